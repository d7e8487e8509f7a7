package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/mount"
)

// A mounter makes the story's mounts, for real or in memory.
type mounter interface {
	mount.Mounter
	tmpfs(path string) error
	bind(source, target string) error
	hold(path string) (release func(), err error)
}

const (
	busyVolume = "pods/db/volumes/data"
	driverFile = "pods/db/vol_data.json"
	precious   = "the only copy\n"
)

func (n node) play(ctx context.Context) error {
	if err := n.build(); err != nil {
		return err
	}
	release, err := n.hold(n.path(busyVolume))
	if err != nil {
		return err
	}
	defer release()
	if err := errors.Join(n.show(ctx), n.expectRefusal(ctx)); err != nil {
		return err
	}
	release()
	return n.expectSuccess(ctx)
}

func (n node) path(below string) string { return filepath.Join(n.root, below) }

func (n node) build() error {
	return errors.Join(
		write(filepath.Join(n.disk, "table.db"), precious),
		write(n.path(driverFile), "{}\n"),
		n.tmpfs(n.path("pods/web/volumes/secret")),
		n.bind(n.disk, n.path("pods/web/volumes/same-disk")),
		n.tmpfs(n.path("pods/web/volumes/stack")),
		n.tmpfs(n.path("pods/web/volumes/stack")),
		n.tmpfs(n.path("pods/web/volumes/stack")),
		n.tmpfs(n.path("plugins/csi/hidden")),
		n.tmpfs(n.path("plugins/csi")),
		n.bind(n.disk, n.path(busyVolume)),
	)
}

func write(path, content string) error {
	return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644))
}

func (n node) show(ctx context.Context) error {
	mounts, err := mount.List(ctx, n.root, mount.WithMounter(n.mounter))
	fmt.Fprintf(n.out, "1. The mounts under %s, in the order they will go:\n", n.root)
	for _, m := range mounts {
		fmt.Fprintf(n.out, "     %s\n", m.Path[strings.Index(m.Path, "/kubelet/")+len("/kubelet/"):])
	}
	return errors.Join(err, n.check(len(mounts) == 8, "all 8 are listed, the stack's layers and the hidden mount too"))
}

func (n node) teardown(ctx context.Context) error {
	return cleanup.Teardown(ctx, n.root, cleanup.WithUnmount(mount.WithMounter(n.mounter), mount.RetryBusy(300*time.Millisecond)))
}

func (n node) expectRefusal(ctx context.Context) error {
	fmt.Fprintf(n.out, "\n2. Teardown, while %s is in use:\n", busyVolume)
	err := n.teardown(ctx)
	fmt.Fprintf(n.out, "     %v\n", err)
	var failure *mount.Error
	named := len(multierr.Errors(err)) == 1 && errors.As(err, &failure) && strings.HasSuffix(failure.Path, busyVolume)
	return errors.Join(
		n.check(named && errors.Is(err, syscall.EBUSY), "it refused, and named the busy mount"),
		n.check(exists(n.path(driverFile)) && exists(n.path("pods/web/volumes/secret")), "it deleted nothing"),
	)
}

func (n node) expectSuccess(ctx context.Context) error {
	fmt.Fprintln(n.out, "\n3. Teardown again, with the volume released:")
	err := n.teardown(ctx)
	left, listErr := mount.List(ctx, n.root, mount.WithMounter(n.mounter))
	data, _ := os.ReadFile(filepath.Join(n.disk, "table.db"))
	failed := errors.Join(listErr, n.check(len(left) == 0, "no mount is left"), n.check(string(data) == precious, "the volume's data is whole"))
	return errors.Join(failed, err, n.check(!exists(n.root), "the directory is gone"))
}

func (n node) check(holds bool, claim string) error {
	if !holds {
		return errors.New("untrue: " + claim)
	}
	fmt.Fprintln(n.out, "   ok:", claim)
	return nil
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
