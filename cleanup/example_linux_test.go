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

// tempTree makes a directory with these files, since deletion is never faked.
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

// left lists what dir holds, and removes it.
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

func ExampleTeardown() {
	dir := tempTree("vol_data.json")
	fake := mounttest.New(dir+"/volume").Busy(dir+"/volume", -1)

	err := cleanup.Teardown(context.Background(), dir, cleanup.WithUnmount(mount.WithMounter(fake), mount.RetryBusy(0)))
	fmt.Println(errors.Is(err, mount.ErrMountsRemain), left(dir))
	// Output: true [- vol_data.json]
}

func ExampleTeardownAll() {
	data, run := tempTree("bin/kubelet"), tempTree("containerd.sock")
	defer os.RemoveAll(run)
	fake := mounttest.New(run+"/rootfs").Busy(run+"/rootfs", -1)

	err := cleanup.TeardownAll(context.Background(), []cleanup.Target{{Path: data}, {Path: run}},
		cleanup.WithUnmount(mount.WithMounter(fake), mount.RetryBusy(0)))
	fmt.Println(errors.Is(err, mount.ErrMountsRemain), left(data))
	// Output: true [d bin/]
}

func ExampleTarget() {
	dir := tempTree("config.yaml", "etcd/member")

	err := cleanup.TeardownAll(context.Background(), []cleanup.Target{
		{Path: dir},
		{Path: dir + "/etcd", Options: []cleanup.Option{cleanup.KeepDir()}},
	})
	fmt.Println(err, left(dir))
	// Output: <nil> [d etcd/]
}

func ExamplePreview() {
	dir := tempTree("pods/a/etc-hosts")
	fake := mounttest.New(dir + "/pods/a/volume")

	plan, err := cleanup.Preview(context.Background(), dir, cleanup.KeepDir(), cleanup.WithUnmount(mount.WithMounter(fake)))
	fmt.Println(len(plan.Unmount), filepath.Base(plan.Delete[0]), plan.Entries, err, left(dir))
	// Output: 1 pods 3 <nil> [d pods/]
}

func ExampleRemoveMountPoint() {
	dir := tempTree("block-device", "vol_data.json")
	fake := mounttest.New().Bind("/dev/sdb", dir+"/block-device")

	fmt.Println(cleanup.RemoveMountPoint(context.Background(), dir+"/block-device", cleanup.WithUnmount(mount.WithMounter(fake))), left(dir))
	// Output: <nil> [- vol_data.json]
}

func ExampleKeepDir() {
	dir := tempTree("a", "b")

	fmt.Println(cleanup.SafeRemoveAll(context.Background(), dir, cleanup.KeepDir()), left(dir))
	// Output: <nil> []
}

func ExampleEmptyMountedRoot() {
	dir := tempTree("config.yaml")
	fake := mounttest.New(dir, dir+"/volume")

	err := cleanup.Teardown(context.Background(), dir, cleanup.EmptyMountedRoot(), cleanup.WithUnmount(mount.WithMounter(fake)))
	fmt.Println(err, len(fake.Paths()), left(dir))
	// Output: <nil> 1 []
}

func ExampleEmptyIfMountedOrLinked() {
	plain, disk := tempTree("config.yaml"), tempTree("config.yaml")
	withFake := cleanup.WithUnmount(mount.WithMounter(mounttest.New(disk)))

	for _, dir := range []string{plain, disk} {
		fmt.Println(cleanup.Teardown(context.Background(), dir, cleanup.EmptyIfMountedOrLinked(), withFake), left(dir))
	}
	// Output:
	// <nil> gone
	// <nil> []
}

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

func ExampleAllowNetwork() {
	share := tempTree("pvc-1/data")
	onNFS := cleanup.WithUnmount(mount.WithMounter(mounttest.New().Mount(share, "nfs4")))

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

func ExampleWithUnmount() {
	dir := tempTree()
	fake := mounttest.New(dir+"/volume").Busy(dir+"/volume", -1)

	err := cleanup.Teardown(context.Background(), dir,
		cleanup.WithUnmount(mount.WithMounter(fake), mount.RetryBusy(0), mount.Detach(mount.AsFallback)))
	fmt.Println(err, left(dir))
	// Output: <nil> gone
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

func ExampleIgnoreDependentMounts() {
	dir := tempTree("volume/data")
	fake := cleanup.WithUnmount(mount.WithMounter(mounttest.New().Bind(dir+"/volume", "/var/lib/longhorn")))

	err := cleanup.Teardown(context.Background(), dir, fake)
	fmt.Println(errors.Is(err, cleanup.ErrMountBoundary))
	fmt.Println(cleanup.Teardown(context.Background(), dir, fake, cleanup.IgnoreDependentMounts()), left(dir))
	// Output:
	// true
	// <nil> gone
}
