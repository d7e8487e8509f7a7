package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/mount"
)

// A store is a shim's directory of bundles, one for each container.
type store struct {
	dir string
	// mounter is mount.System, or a fake in tests.
	mounter mount.Mounter
	// running reports whether a container's process is still alive.
	running func(id string) bool
	// exitGrace is how long a process that has just been killed may keep its rootfs busy.
	exitGrace time.Duration
}

var errRunning = errors.New("the container is still running")

// remove takes down one bundle. It is safe to repeat, and leaves every file in
// place if a mount remains.
func (s store) remove(ctx context.Context, id string) error {
	if id != filepath.Base(id) || !filepath.IsLocal(id) || id == "." {
		return fmt.Errorf("%q is not a container ID: %w", id, fs.ErrInvalid)
	}
	bundle := filepath.Join(s.dir, id)
	opts := []cleanup.Option{
		cleanup.Guard(func(context.Context) error {
			if s.running(id) {
				return errRunning
			}
			return nil
		}),
		cleanup.WithUnmount(mount.WithMounter(s.mounter), mount.RetryBusy(s.exitGrace)),
	}
	// Files beneath the rootfs mount point are not ours, and this refuses to delete them.
	if err := cleanup.RemoveMountPoint(ctx, filepath.Join(bundle, "rootfs"), opts...); err != nil {
		return err
	}
	return cleanup.Teardown(ctx, bundle, opts...)
}

// sweep removes the bundles that a crash left behind. One that is stuck does not
// stop the others.
func (s store) sweep(ctx context.Context) (removed []string, failures error) {
	bundles, err := os.ReadDir(s.dir)
	if err != nil {
		return nil, err
	}
	for _, bundle := range bundles {
		if err := s.remove(ctx, bundle.Name()); err == nil {
			removed = append(removed, bundle.Name())
		} else if !errors.Is(err, errRunning) {
			failures = multierr.Append(failures, err)
		}
	}
	return removed, failures
}
