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

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/mount"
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

func resetK0s(ctx context.Context, kubeletRoot string) error {
	mayBeADisk := cleanup.EmptyIfMountedOrLinked()
	return cleanup.TeardownAll(ctx, []cleanup.Target{
		{Path: kubeletRoot}, // by default /var/lib/k0s/kubelet; unmounted and deleted, wherever it is
		{Path: "/var/lib/k0s", Options: []cleanup.Option{mayBeADisk, cleanup.Keep("/var/lib/k0s/images")}},
		{Path: "/run/k0s", Options: []cleanup.Option{mayBeADisk}},
	})
}

func nodeUnpublishVolume(ctx context.Context, targetPath string, opts ...cleanup.Option) error {
	return mount.ForOperator(cleanup.RemoveMountPoint(ctx, targetPath, opts...)) // no Go options in the kubelet's log
}

func unpublishNetworkVolume(ctx context.Context, targetPath string, opts ...cleanup.Option) error {
	force := cleanup.WithUnmount(mount.Force(mount.IfBlocked), mount.StallTimeout(30*time.Second))
	return nodeUnpublishVolume(ctx, targetPath, append([]cleanup.Option{force}, opts...)...)
}

func stillPublished(ctx context.Context, stagingPath, device string) (bool, error) {
	published, err := isBoundIn(ctx, "/pods/", stagingPath)
	if published || err != nil || device == "" {
		return published, err
	}
	return isBoundIn(ctx, "/volumeDevices/publish/", device) // a raw block volume is a bind of its node
}

func isBoundIn(ctx context.Context, dir, source string) (bool, error) {
	refs, err := mount.Refs(ctx, source, mount.FollowRoot())
	if errors.Is(err, fs.ErrNotExist) { // os.IsNotExist does not see through our errors
		return false, nil
	}
	if err != nil {
		return false, err
	}
	staged, err := mount.List(ctx, source, mount.FollowRoot())
	if err != nil && !errors.Is(err, mount.ErrPropagation) { // with that error, the list is still complete
		return false, err
	}
	return slices.ContainsFunc(refs, func(ref mount.Mount) bool {
		// A bind is a peer or slave of its source. Another volume's mount of the same export is neither.
		// If both are private, the table cannot tell, and ref counts as a bind.
		isSource := func(m mount.Mount) bool {
			return m.PeerGroup == ref.PeerGroup || m.PeerGroup != 0 && m.PeerGroup == ref.Master
		}
		return strings.Contains(ref.Path, dir) && (len(staged) == 0 || slices.ContainsFunc(staged, isSource))
	}), nil
}

func unstageDisk(ctx context.Context, stagingPath, device string) error {
	if err := checkVisible(ctx, stagingPath, device); err != nil {
		return err
	}
	if err := nodeUnpublishVolume(ctx, stagingPath); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second) // so that the kubelet logs the holder, and retries soon
	defer cancel()
	if err := mount.WaitReleased(ctx, device); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil // the disk has been detached already
}

// A missing device means "detached" only if the kernel has lost the staged disk too.
func checkVisible(ctx context.Context, stagingPath, device string) error {
	exists := func(path string) bool { _, err := os.Stat(path); return err == nil }
	staged, err := mount.List(ctx, stagingPath)
	for _, m := range staged {
		attached := exists(fmt.Sprintf("/sys/dev/block/%d:%d", m.Major, m.Minor)) || exists("/sys/class/block/"+filepath.Base(m.Source))
		if attached && !exists(device) {
			return fmt.Errorf("the disk is still attached, but this container has no %q; give it the host's /dev", device)
		}
	}
	if errors.Is(err, mount.ErrPropagation) {
		return nil
	}
	return err
}

func deleteBundle(ctx context.Context, bundle string, opts ...cleanup.Option) error {
	if err := cleanup.RemoveMountPoint(ctx, filepath.Join(bundle, "rootfs"), opts...); err != nil {
		return err
	}
	// The link's target goes first, so that a repeated call still finds the link.
	if work, _ := os.Readlink(filepath.Join(bundle, "work")); filepath.IsAbs(work) {
		if err := hideAndDelete(ctx, work, opts...); err != nil {
			return err
		}
	}
	return hideAndDelete(ctx, bundle, opts...)
}

// A restarted containerd skips hidden directories, and so never loads half a bundle.
func hideAndDelete(ctx context.Context, dir string, opts ...cleanup.Option) error {
	hidden := filepath.Join(filepath.Dir(dir), "."+filepath.Base(dir))
	err := os.Rename(dir, hidden)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil // an earlier call has got this far
	}
	return errors.Join(err, cleanup.Teardown(ctx, hidden, opts...))
}

func unmountRootfs(ctx context.Context, rootfs string) error {
	if rootfs == "" { // the runc shim's container has no rootfs mount; to us an empty path is an error
		return nil
	}
	return mount.UnmountTree(ctx, rootfs)
}

func removeNetworkNamespace(ctx context.Context, path string) error {
	return cleanup.RemoveMountPoint(ctx, path, cleanup.WithUnmount(mount.Detach(mount.FromStart))) // a plugin may have it open
}

func removeSnapshot(ctx context.Context, dir string) error {
	return cleanup.Teardown(ctx, dir, cleanup.IgnoreDependentMounts()) // only if the runtime counts its layers' users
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
	return mount.UnmountTree(ctx, dir, mount.RetryBusy(0), mount.Detach(mount.AsFallback))
}

func ensureRemoveAll(ctx context.Context, dir string) error {
	if _, err := os.Readlink(dir); err == nil {
		return cleanup.SafeRemoveAll(ctx, dir) // which removes the link alone
	}
	return cleanup.Teardown(ctx, dir, cleanup.WithUnmount(mount.RetryBusy(0), mount.Detach(mount.AsFallback)))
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
	return nodeUnpublishVolume(ctx, targetPath)
}

func removeLogged(ctx context.Context, logger *slog.Logger, dir string) error {
	err := cleanup.Teardown(ctx, dir, cleanup.WithUnmount(mount.OnEvent(func(e mount.Event) { logger.Debug("unmount", "event", e) })))
	for _, cause := range multierr.Errors(err) {
		logger.Error("teardown failed", "cause", cause) // cause.op, .path, .error, .holders and .hint
	}
	return mount.ForOperator(err)
}

func reset(ctx context.Context, dir string, m mount.Mounter) error {
	return cleanup.Teardown(ctx, dir, cleanup.WithMounter(m), cleanup.WithUnmount(mount.RetryBusy(0))) // the default retries for 2 s
}

func TestBusyVolumeStopsTheReset(t *testing.T) {
	dir := t.TempDir()
	fake := mounttest.New(dir+"/secret", dir+"/data").Hold(dir+"/data", mount.Holder{How: mount.HowOpenFile, PID: 412})

	var failure *mount.Error
	if err := reset(t.Context(), dir, fake); !errors.As(err, &failure) || !errors.Is(err, syscall.EBUSY) {
		t.Fatalf("got %v", err)
	}
	if _, err := os.Stat(dir); err != nil || len(fake.Paths()) != 1 {
		t.Errorf("%s is busy, yet: %v, %q", failure.Path, err, fake.Paths())
	}
}
