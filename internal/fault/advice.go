package fault

import (
	"errors"
	"syscall"
)

// Advice says what to do about an error. It keeps apart what anyone can do and what only the Go caller can.
type Advice struct {
	Plain string // what anyone can do; it names no option
	Offer string // what the caller can do instead, such as "pass Detach"
	// Remedies has the options and functions that Offer names, as mount.Error documents them.
	Remedies []string
	// KeepPath is the path to give to Keep, if that is not the path of the failure.
	KeepPath string
}

// Hint returns all of the advice as one text.
func (a Advice) Hint() string {
	if a.Plain == "" || a.Offer == "" {
		return a.Plain + a.Offer
	}
	return a.Plain + ", or " + a.Offer
}

// AdviceFor returns the advice of err, if err is or wraps an error made by this package. Otherwise it
// returns the standard advice for err's errno, which may be empty.
func AdviceFor(err error) Advice {
	if detailed := new(detailedError); errors.As(err, &detailed) {
		return detailed.advice
	}
	return Advice{Plain: errnoHints[Errno(err)]}
}

// Advise returns err with other advice.
func Advise(err error, advice Advice) error {
	return &detailedError{text: err.Error(), advice: advice, err: err}
}

// Offer returns err with advice for the Go caller beside its plain advice. remedies are the options and
// functions in offer that would get past err. An empty offer changes nothing.
func Offer(err error, offer string, remedies ...string) error {
	if offer == "" {
		return err
	}
	return Advise(err, Advice{Plain: AdviceFor(err).Plain, Offer: offer, Remedies: remedies})
}

// errnoHints holds the standard hints for errnos that mean the same from every system call. Errnos
// whose meaning depends on the call, such as EBUSY and EPERM, get their hints where the call is made.
var errnoHints = map[syscall.Errno]string{
	syscall.EACCES:       "check this user's rights to the directories in the path, the security module's log, and the server's export",
	syscall.EIO:          "a disk, filesystem or server in the path has failed: see the kernel log (dmesg)",
	syscall.ESTALE:       staleHandleHint,
	syscall.ENOTCONN:     lostServerHint,
	syscall.ECONNABORTED: lostServerHint,
	syscall.ETIMEDOUT:    lostServerHint,
	syscall.EHOSTDOWN:    lostServerHint,
	syscall.EHOSTUNREACH: lostServerHint,
	syscall.ENOSPC:       noSpaceHint,
	syscall.EDQUOT:       noSpaceHint,
	syscall.EMFILE:       "raise this process's limit on open files (ulimit -n)",
	syscall.ENFILE:       "raise the machine's limit on open files (fs.file-max)",
	syscall.ENOMEM:       "free some memory, or raise this process's limit, and try again",
	syscall.ELOOP:        "the symlinks in the path form a loop, or are too many: give a path without them",
	syscall.ENAMETOOLONG: "check the path: most filesystems allow 255 bytes for each name in it",
	syscall.ENOSYS:       "the kernel, a seccomp filter or the filesystem withholds a system call that this needs",
}

const (
	staleHandleHint = "a network mount in the path is no longer exported, or was changed on its server: try again, or unmount that mount"
	lostServerHint  = "a network or FUSE mount in the path has lost its server: bring that back, or unmount that mount"
	noSpaceHint     = "an overlay or a copy-on-write filesystem needs room even to delete: free some, or raise the quota"
)
