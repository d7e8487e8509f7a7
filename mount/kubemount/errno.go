package kubemount

import (
	"errors"
	"strings"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
)

// errnoPhrases maps the messages of the umount program, in lower case, to errnos. util-linux has its
// own wording for some errnos. For the others, and always in BusyBox, the message is the strerror text
// of glibc or musl. The first match wins, so "block devices are not permitted" has to come before "not
// permitted".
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

// withErrno converts an error from a mount-utils mounter's unmount of path. It returns nil for nil.
//
// mount-utils runs the umount program and returns only its output. withErrno recovers the errno from
// that text, so that errors.Is(err, syscall.EBUSY) works and a busy mount is retried. It quotes a
// message that contains control characters, since the output has several lines and includes the raw
// path. It also marks the error with fault.ErrPlainOnly, so that no hint suggests Detach.
func withErrno(err error, path string) error {
	if err == nil {
		return nil
	}
	text := err.Error()
	if strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r == 0x7f }) {
		text = fault.Quote(text)
	}
	var errno syscall.Errno
	if !errors.As(err, &errno) {
		// Remove the path first, or a directory named "is busy" would be read as EBUSY.
		err = errors.Join(err, errnoIn(strings.ReplaceAll(err.Error(), path, "")))
	}
	return fault.Wrap(fault.Reword(err, text), fault.ErrPlainOnly)
}

// errnoIn returns the errno of the first entry of errnoPhrases that occurs in message, or nil.
func errnoIn(message string) error {
	for _, phrase := range errnoPhrases {
		if strings.Contains(strings.ToLower(message), phrase.text) {
			return phrase.errno
		}
	}
	return nil
}
