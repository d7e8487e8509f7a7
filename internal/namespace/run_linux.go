// Package namespace runs a function in another mount namespace.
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

// Run calls f on a new thread in the namespace at path. If f panics or ends its
// goroutine, so does Run.
func Run(ctx context.Context, path string, f func()) error {
	namespace, err := open(ctx, path)
	if err != nil {
		return err
	}
	entered, done := make(chan error), make(chan func(), 1)
	sys.GoOnOwnThread(func(err error) {
		if err == nil {
			err = explain(unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS))
		}
		namespace.Close()
		select {
		case entered <- err:
			if err == nil {
				call(f, done)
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
		(<-done)()
	}
	return err
}

// call sends a function that ends the way f did.
func call(f func(), done chan<- func()) {
	ending := runtime.Goexit
	defer func() {
		if value := recover(); value != nil {
			ending = func() { panic(value) }
		}
		done <- ending
	}()
	f()
	ending = func() {}
}

func open(ctx context.Context, path string) (*os.File, error) {
	path, err := rootpath.Absolute(path, rootpath.Rules{})
	if err != nil {
		return nil, err
	}
	var file *os.File // closed by its finalizer if the job wakes too late
	err = worker.RunWithoutPool(ctx, worker.Work{Name: "open " + path}, func(*worker.Task) error {
		fd, err := sys.Open(unix.AT_FDCWD, path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY)
		if err == nil {
			file = os.NewFile(uintptr(fd), path)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return file, nil
}

func explain(err error) error {
	switch err {
	case unix.EINVAL:
		return fault.Wrap(fault.New(err, "it is not a mount namespace", "give a path such as /proc/1/ns/mnt"), fs.ErrInvalid)
	case unix.EPERM:
		return fault.New(err, err.Error(), "this needs CAP_SYS_ADMIN and CAP_SYS_CHROOT")
	}
	return err
}
