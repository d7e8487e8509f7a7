//go:build linux

package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/host"
)

const (
	root = host.ScratchDir + "/root"
	// aside holds what belongs to a fixture and lies outside its root.
	aside = host.ScratchDir + "/aside"
)

type fixture func(root string)

func mkdir(path string) string {
	check(os.MkdirAll(path, 0o755))
	return path
}

func write(path string) { check(os.WriteFile(path, []byte("{}\n"), 0o644)) }

func tmpfs(path string) { check(unix.Mount("tmpfs", mkdir(path), "tmpfs", 0, "")) }

func crowd(mounts int) (undo func()) {
	tmpfs("/crowd")
	for i := range mounts {
		tmpfs(fmt.Sprint("/crowd/", i))
	}
	return func() { check(unix.Unmount("/crowd", unix.MNT_DETACH)) }
}

// containers have images of their own, so that no two layers are the same.
func containers(n, layers int) (undo func()) {
	tmpfs("/crowd")
	for i := range n {
		var dirs []string
		for layer := range layers {
			dirs = append(dirs, mkdir(fmt.Sprint("/crowd/snapshots/", i*layers+layer, "/fs")))
			mkdir(dirs[layer] + "/usr")
		}
		check(unix.Mount("overlay", mkdir(fmt.Sprint("/crowd/", i)), "overlay", 0, "userxattr,lowerdir="+strings.Join(dirs, ":")))
	}
	return func() { check(unix.Unmount("/crowd", unix.MNT_DETACH)) }
}

func bundle(root string) {
	snapshot := aside + root
	mkdir(aside + "/image/usr")
	layers := fmt.Sprintf("userxattr,lowerdir=%s,upperdir=%s,workdir=%s", mkdir(aside+"/image"), mkdir(snapshot+"/fs"), mkdir(snapshot+"/work"))
	check(unix.Mount("overlay", mkdir(root+"/rootfs"), "overlay", 0, layers))
	for _, name := range []string{"config.json", "address", "init.pid", "log.json"} {
		write(root + "/" + name)
	}
}

// nestedBundle has a mount inside the container's root filesystem.
func nestedBundle(root string) {
	bundle(root)
	tmpfs(root + "/rootfs/tmp")
}

// pods have eight mounts each: six tmpfs, and two subPath binds from the first of them.
func pods(n int) fixture {
	return each(n, func(pod string) {
		for i := range 6 {
			tmpfs(fmt.Sprint(pod, "/volumes/secret/", i))
		}
		for i := range 2 {
			check(unix.Mount(mkdir(pod+"/volumes/secret/0/key"), mkdir(fmt.Sprint(pod, "/volume-subpaths/app/", i)), "", unix.MS_BIND, ""))
		}
		write(pod + "/etc-hosts")
	})
}

// published is a volume that is staged, and bound on a pod's target.
func published(volume string) {
	tmpfs(aside + volume)
	check(unix.Mount(aside+volume, mkdir(volume+"/mount"), "", unix.MS_BIND, ""))
}

func each(n int, build fixture) fixture {
	return func(root string) {
		for i := range n {
			build(fmt.Sprint(root, "/", i))
		}
	}
}

func files(dirs, perDir int) fixture {
	return each(dirs, func(dir string) {
		mkdir(dir)
		for i := range perDir {
			check(unix.Mknod(fmt.Sprint(dir, "/", i), unix.S_IFREG|0o644, 0))
		}
	})
}

func stack(layers int) fixture {
	return func(root string) {
		for range layers {
			tmpfs(root + "/v")
		}
	}
}

func levels(n int) fixture {
	return func(root string) {
		check(os.Chdir(mkdir(root)))
		for range n {
			check(errors.Join(os.Mkdir("d", 0o755), os.Chdir("d")))
		}
		check(os.Chdir("/"))
	}
}

func concurrently(n int, work func(string) error) func(string) error {
	return func(root string) error {
		errs := make([]error, n)
		var group sync.WaitGroup
		for i := range n {
			group.Go(func() { errs[i] = work(fmt.Sprint(root, "/", i)) })
		}
		group.Wait()
		return errors.Join(errs...)
	}
}

func isUnmounted() bool {
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) { return !strings.HasPrefix(m.Mountpoint, root), false })
	return err == nil && len(mounts) == 0
}

func isGone() bool {
	_, err := os.Lstat(root)
	return errors.Is(err, os.ErrNotExist) && isUnmounted()
}

func targetsAreGone() bool {
	targets, err := filepath.Glob(root + "/*/mount")
	return err == nil && len(targets) == 0 && isUnmounted()
}

func filesAreGone() bool {
	left, err := filepath.Glob(root + "/*/*")
	return err == nil && len(left) == 0 && isUnmounted()
}

func isEmpty() bool { return os.Remove(root) == nil && isGone() }

// prepare builds a fixture and lets its writes reach the disk, so that no contender pays for them.
func prepare(build fixture) {
	check(errors.Join(teardown(root), teardown(aside)))
	build(root)
	scratch, err := os.Open(host.ScratchDir)
	check(err)
	defer scratch.Close()
	check(unix.Syncfs(int(scratch.Fd())))
}
