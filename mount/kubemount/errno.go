package kubemount

import (
	"errors"
	"strings"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
)

// errnoPhrases are how umount words an errno, in lower case. util-linux has words of its own for
// some. For the others, and in BusyBox, they are glibc's or musl's.
var errnoPhrases = []struct {
	text  string
	errno syscall.Errno
}{
	{"block devices are not permitted", syscall.EACCES},
	{"permission denied", syscall.EACCES},
	{"must be superuser", syscall.EPERM},
	{"not permitted", syscall.EPERM},
	{"is busy", syscall.EBUSY},
	{"resource busy", syscall.EBUSY},
	{"not mounted", syscall.EINVAL},
	{"invalid argument", syscall.EINVAL},
	{"no mount point specified", syscall.ENOENT},
	{"no such file", syscall.ENOENT},
	{"can't write superblock", syscall.EIO},
	{"input/output error", syscall.EIO},
	{"i/o error", syscall.EIO},
	{"stale file handle", syscall.ESTALE},
	{"not connected", syscall.ENOTCONN},
	{"connection abort", syscall.ECONNABORTED},
	{"timed out", syscall.ETIMEDOUT},
	{"host is down", syscall.EHOSTDOWN},
	{"no route to host", syscall.EHOSTUNREACH},
	{"host is unreachable", syscall.EHOSTUNREACH},
}

// withErrno recovers the errno that running umount loses, and quotes the message,
// which has several lines and the raw path in it.
func withErrno(err error, path string) error {
	if err == nil {
		return nil
	}
	text := err.Error()
	if strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r == 0x7f }) {
		text = fault.Quote(text)
	}
	if errno := syscall.Errno(0); !errors.As(err, &errno) {
		err = errors.Join(err, errnoIn(strings.ReplaceAll(err.Error(), path, "")))
	}
	return fault.Wrap(fault.New(err, text, fault.Hint(err)), fault.ErrPlainOnly)
}

func errnoIn(message string) error {
	for _, phrase := range errnoPhrases {
		if strings.Contains(strings.ToLower(message), phrase.text) {
			return phrase.errno
		}
	}
	return nil
}
