package namespace

import (
	"context"
	"io/fs"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// Run calls f on a new thread in the mount namespace at path, such as /proc/1/ns/mnt, and waits for f
// to return. If f panics or calls runtime.Goexit, Run does the same on the calling goroutine.
//
// If ctx ends before the thread has entered the namespace, Run returns an error and f is never
// called. Once f has started, Run waits for it regardless of ctx.
func Run(ctx context.Context, path string, f func()) error {
	namespace, err := openNamespace(ctx, path)
	if err != nil {
		return err
	}
	// entered is unbuffered, so f starts only if Run has received the result of setns and will wait.
	entered := make(chan error)
	done := make(chan func(), 1)
	sys.GoOnOwnThread(func(err error) {
		if err == nil {
			err = explainSetnsError(unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS))
		}
		namespace.Close()
		select {
		case entered <- err:
			if err == nil {
				callAndReportExit(f, done)
			}
		case <-ctx.Done():
		}
	})
	select {
	case err = <-entered:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err == nil {
		repeatExit := <-done
		repeatExit()
	}
	return err
}

// callAndReportExit calls f, and then sends on done a function with which another goroutine can end
// as f did. That function returns if f returned, panics with the same value if f panicked, and calls
// runtime.Goexit if f did.
func callAndReportExit(f func(), done chan<- func()) {
	// If f neither returns nor panics, it has called runtime.Goexit, as t.Fatal does.
	repeatExit := runtime.Goexit
	defer func() {
		if value := recover(); value != nil {
			repeatExit = func() { panic(value) }
		}
		done <- repeatExit
	}()
	f()
	repeatExit = func() {}
}

// openNamespace opens the namespace file at path. The open runs on a worker goroutine, so that
// openNamespace can return when ctx ends even if the path leads through a hung mount.
func openNamespace(ctx context.Context, path string) (*os.File, error) {
	path, err := rootpath.Absolute(path, rootpath.Rules{})
	if err != nil {
		return nil, err
	}
	// If the open completes after openNamespace has given up, the finalizer of os.File closes the
	// descriptor.
	var file *os.File
	err = worker.RunWithoutPool(ctx, worker.Work{Name: "open " + path}, func(*worker.Task) error {
		// The flags make the open harmless if path names a FIFO or a terminal by mistake.
		fd, err := sys.Open(sys.Cwd, path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY)
		if err == nil {
			file = os.NewFile(uintptr(fd.Int()), path)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return file, nil
}

// explainSetnsError adds a hint to the errors of setns(2) that the user can correct. It returns any
// other error, and nil, unchanged.
func explainSetnsError(err error) error {
	switch err {
	case unix.EINVAL:
		return fault.Wrap(fault.New(err, "it is not a mount namespace", "give a path such as /proc/1/ns/mnt"), fs.ErrInvalid)
	case unix.EPERM:
		return fault.New(err, err.Error(), "this needs CAP_SYS_ADMIN and CAP_SYS_CHROOT")
	}
	return err
}
