//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"sync"
	"time"

	containerd "github.com/containerd/containerd/v2/core/mount"
	moby "github.com/moby/sys/mount"
	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/kubemount"
)

type row struct {
	name string
	run  func()
}

type contender struct {
	name string
	work func(root string) error
}

func teardown(root string) error      { return cleanup.Teardown(context.Background(), root) }
func unmountTree(root string) error   { return mount.UnmountTree(context.Background(), root) }
func safeRemoveAll(root string) error { return cleanup.SafeRemoveAll(context.Background(), root) }

func teardownWith(name string, opts ...cleanup.Option) contender {
	return contender{name, func(root string) error { return cleanup.Teardown(context.Background(), root, opts...) }}
}

// wrapper is what an importer puts round the system's mounter for metrics.
type wrapper struct{ mount.Mounter }

var wrapped = mount.WithMounter(wrapper{mount.System()})

func unmountWrapped(root string) error { return mount.UnmountTree(context.Background(), root, wrapped) }

var ignoring = cleanup.IgnoreDependentMounts()

// withOptions has each option that changes what a look has to show.
var withOptions = []contender{
	teardowns[0],
	teardownWith("wrapped", cleanup.WithUnmount(wrapped)),
	teardownWith("ignoring", ignoring),
	teardownWith("and with OnEvent", ignoring, cleanup.WithUnmount(mount.OnEvent(func(mount.Event) {}))),
	{"and with Keep", func(root string) error {
		return errors.Join(cleanup.Teardown(context.Background(), root, ignoring, cleanup.Keep(root+"/address")), os.Remove(root+"/address"), os.Remove(root))
	}},
	teardownWith("and detaching", ignoring, cleanup.WithUnmount(mount.Detach(mount.FromStart))),
	{"UnmountTree", thenRemove(unmountTree)},
	{"RemoveMountPoint", thenRemove(func(root string) error { return cleanup.RemoveMountPoint(context.Background(), root+"/rootfs") })},
}

func containerdUnmount(root string) error { return containerd.UnmountRecursive(root, 0) }

func thenRemove(unmount func(string) error) func(string) error {
	return func(root string) error { return errors.Join(unmount(root), os.RemoveAll(root)) }
}

// allOf tears down each of the n entries of the root as a root of its own.
func allOf(n int, opts ...cleanup.Option) contender {
	return contender{"TeardownAll", func(root string) error {
		var targets []cleanup.Target
		for i := range n {
			targets = append(targets, cleanup.Target{Path: fmt.Sprint(root, "/", i)})
		}
		return cleanup.TeardownAll(context.Background(), targets, opts...)
	}}
}

func manyRoots(n int) {
	for name, opts := range map[string][]cleanup.Option{"removed": nil, "with KeepDir": {cleanup.KeepDir()}} {
		build := each(n, func(root string) { tmpfs(root + "/v"); write(root + "/f") })
		show(name, medians(1, func(int) time.Duration { return timeOnce(allOf(n, opts...), build, filesAreGone) })[0])
	}
}

// volumes is how many a driver unpublishes.
const volumes = 100

func inTurn(unpublish func(target string) error) func(string) error {
	return func(root string) (err error) {
		for i := range volumes {
			err = errors.Join(err, unpublish(fmt.Sprint(root, "/", i, "/mount")))
		}
		return err
	}
}

// driversMounter is made when it is first used, on the throwaway host, since that runs umount.
var driversMounter = sync.OnceValue(func() mountutils.Interface { return mountutils.NewWithoutSystemd("") })

var unpublishers = []contender{
	{"kubemount", inTurn(func(target string) error { return kubemount.CleanupMountPoint(target, driversMounter(), true) })},
	{"RemoveMountPoint", inTurn(func(target string) error { return cleanup.RemoveMountPoint(context.Background(), target) })},
	{"mount-utils", inTurn(func(target string) error { return mountutils.CleanupMountPoint(target, driversMounter(), true) })},
}

// Ours comes first in each list.
var (
	teardowns  = []contender{{"Teardown", teardown}, {"moby", thenRemove(moby.RecursiveUnmount)}, {"containerd", thenRemove(containerdUnmount)}}
	unmounters = []contender{{"UnmountTree", unmountTree}, {"moby", moby.RecursiveUnmount}, {"containerd", containerdUnmount}}
	removers   = []contender{
		{"SafeRemoveAll", safeRemoveAll}, {"os.RemoveAll", os.RemoveAll},
		{"rm -rf", func(root string) error { return exec.Command("rm", "-rf", root).Run() }},
	}
)

func rows() []row {
	return append(neighbourRows(), []row{
		{"bundle on a host with 20,000 other mounts", func() {
			defer crowd(20_000)()
			compareEach(withOptions, teardowns[1:], bundle, isGone)
		}},
		{"nested bundle on that host", func() {
			defer crowd(20_000)()
			compare(teardowns, nestedBundle, isGone)
		}},
		{"bundle among 500 overlays of 10 layers", func() {
			defer containers(500, 10)()
			compare(teardowns, bundle, isGone)
		}},
		{"bundle on a quiet host", func() { compare(teardowns, bundle, isGone) }},
		{"pods: teardown of 250, with 2,000 mounts", func() { compare(teardowns, pods(250), isGone) }},
		{"pods: unmount alone", func() {
			compareEach([]contender{unmounters[0], {"wrapped", unmountWrapped}}, unmounters[1:], pods(250), isUnmounted)
		}},
		{"volumes: 100 unpublished in turn, with 2,000 other mounts", func() {
			defer crowd(2000)()
			compareEach(unpublishers[:2], unpublishers[2:], each(volumes, published), targetsAreGone)
		}},
		{"roots: 1,000, each with a mount and a file", func() { manyRoots(1000) }},
		{"roots: 10,000", func() { manyRoots(10_000) }},
		{"throttled: 25,000 mounts, stopped 80 ms in each 100", throttled},
		{"files: 40,000 in 2,000 directories", func() { compare(removers, files(2000, 20), isGone) }},
		{"busy: 50 mounts", busy},
		{"busy: the holder among 10,000 processes", func() { holderAmong(10_000) }},
		{"scale: ten times the mounts", func() { scale(unmounters[0], pods(250), pods(2500), isUnmounted) }},
		{"scale: ten times the files", func() { scale(removers[0], files(500, 20), files(5000, 20), isGone) }},
		{"limits: 4,096 layers on one path", func() { watch(stack(4096), unmountTree, isUnmounted) }},
		{"limits: a million files in one directory", func() { watch(files(1, 1_000_000), safeRemoveAll, isGone) }},
		{"limits: 100,000 levels", func() { watch(levels(100_000), safeRemoveAll, isGone) }},
		{"limits: 100 bundles at once", func() { watch(each(100, bundle), concurrently(100, teardown), isEmpty) }},
	}...)
}
