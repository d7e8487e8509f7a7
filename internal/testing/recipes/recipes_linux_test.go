package recipes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"log/slog"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/multierr"
	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/kubemount"
	"github.com/teardown/teardown/mount/mounttest"
	"github.com/teardown/teardown/sysctl"
)

func resetKubelet(ctx context.Context) error {
	if _, err := sysctl.EnsureMayDetachMounts(); err != nil {
		log.Print(err)
	}
	err := cleanup.Teardown(ctx, "/var/lib/kubelet",
		cleanup.FollowRoot(),       // if the path is a symlink, work on its target
		cleanup.EmptyMountedRoot(), // keep the directory itself, and any disk mounted on it
	)
	if errors.Is(err, mount.ErrMountsRemain) {
		log.Print("a mount is in the way, so the files were kept; err says what to do")
	}
	return err
}

func cleanKubeletDir(ctx context.Context, dir string) error {
	if _, err := sysctl.EnsureMayDetachMounts(); err != nil {
		log.Print(err)
	}
	return cleanup.Teardown(ctx, dir, cleanup.FollowRoot(), cleanup.EmptyMountedRoot())
}

func resetK0s(ctx context.Context) error {
	return cleanup.TeardownAll(ctx, []cleanup.Target{
		{Path: "/var/lib/k0s", Options: []cleanup.Option{cleanup.Keep("/var/lib/k0s/images")}},
		{Path: "/run/k0s"},
	}, cleanup.EmptyIfMountedOrLinked())
}

func nodeUnstageVolume(stagingPath string, mounter mountutils.Interface) error {
	return kubemount.CleanupMountPoint(stagingPath, mounter, true)
}

func nodeUnpublishVolume(ctx context.Context, targetPath string) error {
	return cleanup.RemoveMountPoint(ctx, targetPath)
}

func unpublishNetworkVolume(ctx context.Context, targetPath string) error {
	return cleanup.RemoveMountPoint(ctx, targetPath, cleanup.WithUnmount(mount.Force(mount.IfBlocked), mount.StallTimeout(30*time.Second)))
}

func stillPublished(ctx context.Context, stagingPath string) (bool, error) {
	refs, err := mount.Refs(ctx, stagingPath)
	if errors.Is(err, fs.ErrNotExist) { // os.IsNotExist does not see through our errors
		return false, nil
	}
	if err != nil {
		return false, err
	}
	staged, err := mount.List(ctx, stagingPath)
	if err != nil && !errors.Is(err, mount.ErrPropagation) { // with that error, the list is still complete
		return false, err
	}
	return slices.ContainsFunc(refs, func(ref mount.Mount) bool {
		// A bind is a peer or slave of its source. Another volume's mount of the same export is neither.
		// If both are private, the table cannot tell, and ref counts as a bind.
		isSource := func(m mount.Mount) bool {
			return m.PeerGroup == ref.PeerGroup || m.PeerGroup != 0 && m.PeerGroup == ref.Master
		}
		return strings.Contains(ref.Path, "/pods/") && (len(staged) == 0 || slices.ContainsFunc(staged, isSource))
	}), nil
}

func unstageDisk(ctx context.Context, stagingPath, device string) error {
	if err := cleanup.RemoveMountPoint(ctx, stagingPath); err != nil {
		return err
	}
	err := mount.WaitReleased(ctx, device) // a name that outlasts the unmount, such as /dev/disk/by-id/…
	if errors.Is(err, fs.ErrNotExist) {
		return nil // the disk has been detached already
	}
	return err
}

func deleteBundle(ctx context.Context, bundle string) error {
	patiently := cleanup.WithUnmount(mount.RetryBusy(5 * time.Second))
	if err := cleanup.RemoveMountPoint(ctx, filepath.Join(bundle, "rootfs"), patiently); err != nil {
		return err
	}
	return cleanup.Teardown(ctx, bundle, patiently)
}

func unmountAndRemove(ctx context.Context, dir, prefix string) error {
	chosen := []mount.Option{mount.KeepRoot(), mount.Keep(func(m mount.Mount) bool {
		return !strings.HasPrefix(filepath.Base(m.Path), prefix)
	})}
	mounts, err := mount.List(ctx, dir, chosen...)
	if err == nil {
		err = mount.UnmountTree(ctx, dir, chosen...)
	}
	if err != nil {
		return err
	}
	points := map[string]bool{}
	for _, m := range mounts {
		points[m.Path+"/"] = true
	}
	outer := "none"
	for _, point := range slices.Sorted(maps.Keys(points)) {
		// An inner mount point has gone with its mount's parent, and its path may lead elsewhere now.
		if !strings.HasPrefix(point, outer) {
			outer, err = point, multierr.Append(err, cleanup.RemoveMountPoint(ctx, point))
		}
	}
	return err
}

func recursiveUnmount(ctx context.Context, dir string) error {
	return mount.UnmountTree(ctx, dir, mount.Detach(mount.AsFallback))
}

func ensureRemoveAll(ctx context.Context, dir string) error {
	return cleanup.Teardown(ctx, dir, cleanup.WithUnmount(mount.Detach(mount.AsFallback)))
}

func resetHost(ctx context.Context) error {
	return mount.InNamespace(ctx, "/proc/1/ns/mnt", func(ctx context.Context) error {
		return cleanup.Teardown(ctx, "/var/lib/k0s") // not in a new goroutine, which would be outside
	})
}

type fusermount struct{ mount.Mounter }

func (f fusermount) Unmount(ctx context.Context, m mount.Mount, mode mount.Mode) error {
	if !strings.HasPrefix(m.FSType, "fuse") || mode.Force {
		return f.Mounter.Unmount(ctx, m, mode)
	}
	flags := "-u"
	if mode.Detach {
		flags = "-uz"
	}
	cmd := exec.CommandContext(ctx, "fusermount3", flags, "--", m.Path)
	cmd.Env = append(os.Environ(), "LC_ALL=C")
	output, err := cmd.CombinedOutput()
	if strings.HasSuffix(string(output), " busy\n") {
		err = syscall.EBUSY // which is retried, and gets its holders named
	}
	if err != nil {
		return fmt.Errorf("fusermount3 said %q: %w", output, err)
	}
	return nil
}

func undoPublish(ctx context.Context, targetPath string) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	return cleanup.RemoveMountPoint(ctx, targetPath)
}

func removeLogged(ctx context.Context, logger *slog.Logger, dir string) error {
	err := cleanup.Teardown(ctx, dir, cleanup.WithUnmount(mount.OnEvent(func(e mount.Event) { logger.Debug("unmount", "event", e) })))
	for _, cause := range multierr.Errors(err) {
		logger.Error("teardown failed", "cause", cause) // cause.op, .path, .error, .holders and .hint
	}
	return mount.WithoutHints(err)
}

func reset(ctx context.Context, dir string, m mount.Mounter) error {
	return cleanup.Teardown(ctx, dir, cleanup.WithUnmount(mount.WithMounter(m), mount.RetryBusy(0))) // the default retries for 2 s
}

func TestBusyVolumeStopsTheReset(t *testing.T) {
	dir := t.TempDir()
	fake := mounttest.New(dir+"/secret", dir+"/data").Busy(dir+"/data", -1) // -1: always

	var failure *mount.Error
	if err := reset(t.Context(), dir, fake); !errors.As(err, &failure) || !errors.Is(err, syscall.EBUSY) {
		t.Fatalf("got %v", err)
	}
	if _, err := os.Stat(dir); err != nil || len(fake.Paths()) != 1 {
		t.Errorf("%s is busy, yet: %v, %q", failure.Path, err, fake.Paths())
	}
}

func TestWithMountUtils(t *testing.T) {
	dir := t.TempDir()
	fake := mountutils.NewFakeMounter([]mountutils.MountPoint{{Path: dir + "/data"}})
	fake.UnmountFunc = func(string) error { return syscall.EIO }

	if err := reset(t.Context(), dir, kubemount.New(fake)); !errors.Is(err, mount.ErrMountsRemain) {
		t.Errorf("got %v", err)
	}
}
