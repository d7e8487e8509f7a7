package cleanup_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

// tempTree creates a temporary directory that contains the given empty files. The examples need real
// files because deletion is never faked, even with a fake mounter.
func tempTree(files ...string) string {
	dir, err := os.MkdirTemp("", "example")
	for _, file := range files {
		err = errors.Join(err, os.MkdirAll(filepath.Dir(dir+"/"+file), 0o755), os.WriteFile(dir+"/"+file, nil, 0o644))
	}
	if err != nil {
		log.Fatal(err)
	}
	return dir
}

// left returns the entries that remain in dir, or "gone" if dir cannot be read. It then removes dir.
func left(dir string) string {
	defer os.RemoveAll(dir)
	entries, err := os.ReadDir(dir)
	if err != nil {
		return "gone"
	}
	return fmt.Sprint(entries)
}

func ExampleSafeRemoveAll() {
	dir := tempTree("pods/a/etc-hosts")

	fmt.Println(cleanup.SafeRemoveAll(context.Background(), dir), left(dir))
	// Output: <nil> gone
}

// The volume stays busy, so Teardown fails and does not delete the file beside it. Leave out
// WithMounter to work on real mounts.
func ExampleTeardown() {
	dir := tempTree("vol_data.json")
	fake := mounttest.New(dir+"/volume").Busy(dir+"/volume", -1)

	err := cleanup.Teardown(context.Background(), dir, cleanup.WithUnmount(mount.WithMounter(fake), mount.RetryBusy(0)))
	fmt.Println(errors.Is(err, mount.ErrMountsRemain), left(dir))
	// Output: true [- vol_data.json]
}

// A mount in the run directory stays busy, so the data directory is not deleted either.
func ExampleTeardownAll() {
	data, run := tempTree("bin/kubelet"), tempTree("containerd.sock")
	defer os.RemoveAll(run)
	fake := mounttest.New(run+"/rootfs").Busy(run+"/rootfs", -1)

	err := cleanup.TeardownAll(context.Background(), []cleanup.Target{{Path: data}, {Path: run}},
		cleanup.WithUnmount(mount.WithMounter(fake), mount.RetryBusy(0)))
	fmt.Println(errors.Is(err, mount.ErrMountsRemain), left(data))
	// Output: true [d bin/]
}

// The inner target has KeepDir, so the etcd directory is emptied but stays, and so does its parent.
func ExampleTarget() {
	dir := tempTree("config.yaml", "etcd/member")

	err := cleanup.TeardownAll(context.Background(), []cleanup.Target{
		{Path: dir},
		{Path: dir + "/etcd", Options: []cleanup.Option{cleanup.KeepDir()}},
	})
	fmt.Println(err, left(dir))
	// Output: <nil> [d etcd/]
}

// Teardown would unmount one volume and delete pods, which makes three entries with its contents.
// Preview itself deletes nothing.
func ExamplePreview() {
	dir := tempTree("pods/a/etc-hosts")
	fake := mounttest.New(dir + "/pods/a/volume")

	plan, err := cleanup.Preview(context.Background(), dir, cleanup.KeepDir(), cleanup.WithMounter(fake))
	fmt.Println(len(plan.Unmount), filepath.Base(plan.Delete[0]), plan.Entries, err, left(dir))
	// Output: 1 pods 3 <nil> [d pods/]
}

// A block volume is a bind mount on a file. Only that file is unmounted and removed.
func ExampleRemoveMountPoint() {
	dir := tempTree("block-device", "vol_data.json")
	fake := mounttest.New().Bind("/dev/sdb", dir+"/block-device")

	fmt.Println(cleanup.RemoveMountPoint(context.Background(), dir+"/block-device", cleanup.WithMounter(fake)), left(dir))
	// Output: <nil> [- vol_data.json]
}

func ExampleKeepDir() {
	dir := tempTree("a", "b")

	fmt.Println(cleanup.SafeRemoveAll(context.Background(), dir, cleanup.KeepDir()), left(dir))
	// Output: <nil> []
}

// The mount on the root stays and is emptied. The volume below the root is unmounted.
func ExampleEmptyMountedRoot() {
	dir := tempTree("config.yaml")
	fake := mounttest.New(dir, dir+"/volume")

	err := cleanup.Teardown(context.Background(), dir, cleanup.EmptyMountedRoot(), cleanup.WithMounter(fake))
	fmt.Println(err, len(fake.Paths()), left(dir))
	// Output: <nil> 1 []
}

// The same call deletes a plain directory, and only empties a directory that is a mount point.
func ExampleEmptyIfMountedOrLinked() {
	plain, disk := tempTree("config.yaml"), tempTree("config.yaml")
	withFake := cleanup.WithMounter(mounttest.New(disk))

	for _, dir := range []string{plain, disk} {
		fmt.Println(cleanup.Teardown(context.Background(), dir, cleanup.EmptyIfMountedOrLinked(), withFake), left(dir))
	}
	// Output:
	// <nil> gone
	// <nil> []
}

// The path kubelet is a symlink to the directory disk, which is emptied.
func ExampleFollowRoot() {
	dir := tempTree("disk/config.yaml")
	defer os.RemoveAll(dir)
	_ = os.Symlink("disk", dir+"/kubelet")

	fmt.Println(cleanup.SafeRemoveAll(context.Background(), dir+"/kubelet", cleanup.FollowRoot(), cleanup.KeepDir()), left(dir+"/disk"))
	// Output: <nil> []
}

func ExampleKeep() {
	dir := tempTree("pki/ca.crt", "pods/a/etc-hosts")

	fmt.Println(cleanup.SafeRemoveAll(context.Background(), dir, cleanup.Keep(dir+"/pki")), left(dir))
	// Output: <nil> [d pki/]
}

// The empty directories are deleted. The file stays, and is reported as an error.
func ExampleEmptyDirsOnly() {
	dir := tempTree("data")
	_ = os.MkdirAll(dir+"/volumes/empty", 0o755)

	fmt.Println(cleanup.SafeRemoveAll(context.Background(), dir, cleanup.EmptyDirsOnly()) != nil, left(dir))
	// Output: true [- data]
}

func ExampleUnlock() {
	dir := tempTree("modcache/go.mod")
	_ = os.Chmod(dir+"/modcache", 0o555)

	fmt.Println(cleanup.SafeRemoveAll(context.Background(), dir, cleanup.Unlock()), left(dir))
	// Output: <nil> gone
}

// A directory on NFS is refused by default, and is deleted with AllowNetwork.
func ExampleAllowNetwork() {
	share := tempTree("pvc-1/data")
	onNFS := cleanup.WithMounter(mounttest.New().Mount(share, "nfs4"))

	fmt.Println(errors.Is(cleanup.Teardown(context.Background(), share+"/pvc-1", onNFS), cleanup.ErrNetworkFilesystem))
	fmt.Println(cleanup.Teardown(context.Background(), share+"/pvc-1", onNFS, cleanup.AllowNetwork()), left(share))
	// Output:
	// true
	// <nil> []
}

func ExampleGuard() {
	dir := tempTree("config.yaml")

	err := cleanup.SafeRemoveAll(context.Background(), dir, cleanup.Guard(func(context.Context) error {
		return errors.New("the node is no longer cordoned")
	}))
	fmt.Println(errors.Is(err, cleanup.ErrGuardRefused), left(dir))
	// Output: true [- config.yaml]
}

// The volume stays busy, so it is unmounted lazily and the directory is then deleted.
func ExampleWithUnmount() {
	dir := tempTree()
	fake := mounttest.New(dir+"/volume").Busy(dir+"/volume", -1)

	err := cleanup.Teardown(context.Background(), dir,
		cleanup.WithUnmount(mount.WithMounter(fake), mount.RetryBusy(0), mount.Detach(mount.AsFallback)))
	fmt.Println(err, left(dir))
	// Output: <nil> gone
}

func ExampleWithMounter() {
	dir := tempTree()
	fake := mounttest.New(dir + "/volume")

	fmt.Println(cleanup.Teardown(context.Background(), dir, cleanup.WithMounter(fake)), fake.Paths(), left(dir))
	// Output: <nil> [] gone
}

func ExampleOnEvent() {
	dir := tempTree("pods/etc-hosts")
	defer os.RemoveAll(dir)

	_ = cleanup.SafeRemoveAll(context.Background(), dir+"/pods", cleanup.OnEvent(func(e cleanup.Event) {
		fmt.Println(e.Kind, filepath.Base(e.Path))
	}))
	// Output:
	// removed etc-hosts
	// removed pods
}

func ExampleEvent_LogValue() {
	fmt.Println(slog.AnyValue(cleanup.Event{Kind: cleanup.Removed, Path: "/node/pods"}).Resolve())
	// Output: [kind=removed path=/node/pods]
}

// A directory in the root is the source of a bind mount elsewhere. Teardown refuses to delete the
// root unless IgnoreDependentMounts is given.
func ExampleIgnoreDependentMounts() {
	dir := tempTree("volume/data")
	fake := cleanup.WithMounter(mounttest.New().Bind(dir+"/volume", "/var/lib/longhorn"))

	err := cleanup.Teardown(context.Background(), dir, fake)
	fmt.Println(errors.Is(err, cleanup.ErrMountBoundary))
	fmt.Println(cleanup.Teardown(context.Background(), dir, fake, cleanup.IgnoreDependentMounts()), left(dir))
	// Output:
	// true
	// <nil> gone
}

// The bind on pods/volume is kept, so its source stays too, although that is in the other root.
func ExamplePreviewAll() {
	dir := tempTree("data/rows/f", "data/junk", "pods/volume/f", "pods/junk")
	defer os.RemoveAll(dir)
	fake := mounttest.New().Bind(dir+"/data/rows", dir+"/pods/volume")

	targets := []cleanup.Target{{Path: dir + "/data"}, {Path: dir + "/pods"}}
	plans, err := cleanup.PreviewAll(context.Background(), targets, cleanup.Keep(dir+"/pods/volume"), cleanup.WithMounter(fake))
	for _, plan := range plans {
		fmt.Println("delete", filepath.Base(plan.Delete[0]), "and keep", filepath.Base(plan.Keep[0]))
	}
	fmt.Println(err)
	// Output:
	// delete junk and keep rows
	// delete junk and keep volume
	// <nil>
}

func ExampleUsers() {
	fake := mounttest.New("/example/data").Hold("/example/data", mount.Holder{How: mount.HowOpenFile, PID: 412, Command: "etcd"})

	fmt.Println(cleanup.Users(context.Background(), []cleanup.Target{{Path: "/example"}}, cleanup.WithMounter(fake)))
	// Output: [PID 412 "etcd" (open file) uses /example/data] <nil>
}

func ExampleStageOf() {
	dir := tempTree("config.yaml")
	fake := mounttest.New(dir + "/volume")

	guard := cleanup.Guard(func(ctx context.Context) error {
		fmt.Println(cleanup.StageOf(ctx), len(fake.Paths()))
		return nil
	})
	fmt.Println(cleanup.Teardown(context.Background(), dir, guard, cleanup.WithMounter(fake)))
	// Output:
	// before unmount 1
	// before removal 0
	// <nil>
}
