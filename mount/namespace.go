package mount

import (
	"context"

	"github.com/teardown/teardown/internal/namespace"
)

// InNamespace runs f on a thread inside the mount namespace at nsPath, and returns what f returns.
// For example, a privileged pod with hostPID reaches the host's namespace at /proc/1/ns/mnt. Every
// function of this module that f calls works in that namespace, and so do the file operations of f
// and the programs that f starts. InNamespace needs CAP_SYS_ADMIN and CAP_SYS_CHROOT.
//
// Goroutines that f starts run on other threads, and are therefore outside the namespace. The thread
// that runs f is never the main thread, and it exits when f returns. InNamespace waits for f, so f
// must return when its context ends.
//
// If nsPath does not exist, the error does not match [io/fs.ErrNotExist], so that it cannot be
// mistaken for f reporting a missing file.
func InNamespace(ctx context.Context, nsPath string, f func(context.Context) error) error {
	var result error
	err := require(f != nil, "the function is nil")
	if err == nil {
		err = namespace.Run(ctx, nsPath, func() { result = f(ctx) })
	}
	if err != nil {
		return newError(OpEnterNamespace, nsPath, err)
	}
	return result
}
