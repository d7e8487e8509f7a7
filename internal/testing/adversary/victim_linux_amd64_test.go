package adversary_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"time"

	"go.uber.org/multierr"
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

// A marker tells the tracer how far the victim has got, by a system call that does nothing.
type marker uint64

const (
	began marker = iota + 1
	cancelled
	returned
	reported

	markerCall, markerMagic = unix.SYS_GETPPID, 0x7ea2d0
)

type order struct {
	Scenario string
	Retry    time.Duration
	Cancel   bool
}

// A result is what a call returned, as far as the judge cares.
type result struct {
	Error     string
	Errnos    []unix.Errno // of those that the adversary injects
	Cancelled bool
	Boundary  bool // it matches cleanup.ErrMountBoundary
	Malformed bool // it is not made of *mount.Error, or passes for "not there"
	Leaked    string
}

var injected = []unix.Errno{unix.EMFILE, unix.ENOMEM, unix.EIO}

func describe(err error) (r result) {
	if err == nil {
		return r
	}
	r = result{Error: err.Error(), Cancelled: errors.Is(err, context.Canceled), Malformed: errors.Is(err, fs.ErrNotExist)}
	r.Boundary = errors.Is(err, cleanup.ErrMountBoundary)
	for _, each := range multierr.Errors(err) {
		r.Malformed = r.Malformed || !errors.As(each, new(*mount.Error))
	}
	for _, errno := range injected {
		if errors.Is(err, errno) {
			r.Errnos = append(r.Errnos, errno)
		}
	}
	return r
}

// victimProgram makes one call after another, as it is told to.
var victimProgram = h.Program{Name: "victim", Main: func(args []string) error {
	if err := h.Kernels[args[0]](); err != nil {
		return err
	}
	time.Sleep(time.Microsecond) // which makes the runtime open its poller
	descriptors, goroutines := len(h.Descriptors()), runtime.NumGoroutine()+1
	firstFD, err := unix.Dup(0)
	if err != nil {
		return err
	}
	unix.Close(firstFD)
	send := func(m marker) { _, _, _ = unix.Syscall(markerCall, markerMagic, uintptr(m), uintptr(firstFD)) }

	cancel, flusher := func() {}, &flusher{mounttest.New(root + "/v"), mount.System()}
	for orders := json.NewDecoder(os.Stdin); ; {
		var o order
		if err := orders.Decode(&o); err != nil {
			return err
		}
		if cancel(); o.Cancel {
			send(cancelled)
			continue
		}
		ctx, stop := context.WithCancel(context.Background())
		cancel = stop
		call := scenarios[o.Scenario].call
		if o.Scenario == whileFlushing {
			call = flusher.call
		}
		go func() {
			send(began)
			err := call(ctx, o.Retry)
			send(returned)
			r := describe(err)
			if o.Scenario != whileFlushing {
				r.Leaked = awaitNoLeak(descriptors, goroutines)
			}
			_ = json.NewEncoder(os.Stdout).Encode(r)
			send(reported)
		}()
	}
}}

func awaitNoLeak(descriptors, goroutines int) string {
	for start := time.Now(); runtime.NumGoroutine() > goroutines || len(h.Descriptors()) > descriptors; time.Sleep(time.Since(start)) {
		if time.Since(start) > time.Minute {
			return fmt.Sprintf("%d goroutines, or one of %q", runtime.NumGoroutine()-goroutines, h.Descriptors())
		}
	}
	return ""
}

// whileFlushing orders a call whose unmount leaves the table and then never returns.
const whileFlushing = "while flushing"

type flusher struct {
	mount.Mounter
	System mount.Mounter // so that the root is looked up on disk, as it is not for a fake alone
}

func (f *flusher) Unmount(ctx context.Context, m mount.Mount, mode mount.Mode) error {
	defer time.Sleep(time.Hour)
	return f.Mounter.Unmount(ctx, m, mode)
}

func (f *flusher) call(ctx context.Context, _ time.Duration) error {
	return mount.UnmountTree(ctx, root, mount.WithMounter(f), mount.StallTimeout(time.Second))
}
