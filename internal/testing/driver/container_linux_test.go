package driver_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/kubemount"
)

var driverProgram = h.Program{Name: "driver", Main: runDriver}

func TestMain(m *testing.M) { h.Main(m, driverProgram, fusetest.Program) }

// A pod says how the driver's container is made.
type pod struct {
	// Volumes are the host's directories to bind in, in order. "/" is bound on /host as a
	// slave, and the others on their own paths as shared.
	Volumes []string
	HostPID bool
}

// A request is one thing for the driver to do: a key of calls, or "tmpfs", "bind" or "read".
type request struct{ Verb, Path, Argument string }

type reply struct {
	Text, Error string
	Busy        bool
}

// A container is the driver's running process, as the host sees it.
type container struct {
	t   *testing.T
	pod pod

	requests *json.Encoder
	replies  *json.Decoder
	stop     func()
}

func startContainer(t *testing.T, p pod) *container {
	t.Helper()
	c := &container{t: t, pod: p, stop: func() {}}
	c.restart()
	return c
}

// restart makes a new container. Its mount table is a clone, and so is not in order of age.
func (c *container) restart() {
	c.t.Helper()
	c.stop()
	spec, err := json.Marshal(c.pod)
	h.Must(c.t, err)
	requests, requestsEnd, err := os.Pipe()
	h.Must(c.t, err)
	defer requests.Close()
	repliesEnd, replies, err := os.Pipe()
	h.Must(c.t, err)
	defer replies.Close()

	cmd := driverProgram.Command(c.t, string(spec))
	cmd.Stdin, cmd.ExtraFiles = requests, []*os.File{replies}
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS}
	if !c.pod.HostPID {
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWPID
	}
	kill := h.Start(c.t, cmd)
	c.requests, c.replies = json.NewEncoder(requestsEnd), json.NewDecoder(repliesEnd)
	c.stop = func() {
		kill()
		requestsEnd.Close()
		repliesEnd.Close()
	}
	c.t.Cleanup(c.stop)
}

func (c *container) ask(verb, path, argument string) (r reply) {
	c.t.Helper()
	h.Must(c.t, c.requests.Encode(request{verb, path, argument}))
	h.Must(c.t, c.replies.Decode(&r))
	return r
}

func (c *container) must(verb, path, argument string) {
	c.t.Helper()
	if r := c.ask(verb, path, argument); r.Error != "" {
		c.t.Fatalf("%s %s: %s", verb, path, r.Error)
	}
}

// What follows runs in the container.

func runDriver(args []string) error {
	var p pod
	if err := json.Unmarshal([]byte(args[0]), &p); err != nil {
		return err
	}
	if err := p.enter(); err != nil {
		return err
	}
	fmt.Println("ready")
	requests, replies := json.NewDecoder(os.Stdin), json.NewEncoder(os.NewFile(3, "replies"))
	for {
		var r request
		if err := requests.Decode(&r); err != nil {
			return err
		}
		text, err := r.serve()
		answer := reply{Text: text, Busy: errors.Is(err, unix.EBUSY)}
		if err != nil {
			answer.Error = err.Error()
		}
		if err := replies.Encode(answer); err != nil {
			return err
		}
	}
}

// enter takes runc's steps for a container with a volume of Bidirectional propagation.
func (p pod) enter() (err error) {
	const rootfs = "/run/rootfs"
	mountAt := func(source, target, fstype string, flags uintptr) {
		if err == nil {
			err = errors.Join(os.MkdirAll(target, 0o755), unix.Mount(source, target, fstype, flags, ""))
		}
	}
	// The mount around the new root is private, so that nothing made here reaches the host.
	mountAt("", "/run", "", unix.MS_PRIVATE)
	mountAt("rootfs", rootfs, "tmpfs", 0)
	mountAt("", rootfs, "", unix.MS_UNBINDABLE) // or the bind of "/" would hold a copy of it
	mountAt("proc", rootfs+"/proc", "proc", 0)
	for _, dir := range []string{"/usr", "/bin", "/sbin", "/lib", "/lib64", "/dev", "/scratch"} {
		if _, missing := os.Stat(dir); missing == nil {
			mountAt(dir, rootfs+dir, "", unix.MS_BIND|unix.MS_REC)
			mountAt("", rootfs+dir, "", unix.MS_PRIVATE|unix.MS_REC)
		}
	}
	for _, dir := range p.Volumes {
		target, propagation := rootfs+dir, uintptr(unix.MS_SHARED)
		if dir == "/" {
			target, propagation = rootfs+"/host", unix.MS_SLAVE
		}
		mountAt(dir, target, "", unix.MS_BIND|unix.MS_REC)
		mountAt("", target, "", propagation|unix.MS_REC)
	}
	mountAt("", rootfs, "", unix.MS_PRIVATE)
	if err != nil {
		return err
	}
	return pivot(rootfs)
}

func pivot(rootfs string) error {
	for _, step := range []func() error{
		func() error { return os.Mkdir(rootfs+"/tmp", 0o755) },
		func() error { return os.Chdir(rootfs) },
		func() error { return unix.Mount("", "/", "", unix.MS_SLAVE, "") },
		func() error { return unix.PivotRoot(".", "tmp") },
		// As slaves, the old root's mounts go without taking the host's along.
		func() error { return unix.Mount("", "/tmp", "", unix.MS_SLAVE|unix.MS_REC, "") },
		func() error { return unix.Unmount("/tmp", unix.MNT_DETACH) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// A driversMounter is a driver's own type around the real mounter, and so runs umount.
type driversMounter struct{ mountutils.Interface }

// The ways to unpublish or unstage.
const (
	mountUtils       = "mount-utils"
	dropIn           = "CleanupMountPoint"
	dropInWithForce  = "CleanupMountWithForce"
	dropInOwnMounter = "CleanupMountPoint_with_own_mounter"
	removeMountPoint = "RemoveMountPoint"
	teardown         = "Teardown"
	unmountTree      = "UnmountTree"
)

var calls = map[string]func(path string, m mountutils.Interface) error{
	mountUtils: func(path string, m mountutils.Interface) error { return mountutils.CleanupMountPoint(path, m, true) },
	dropIn:     func(path string, m mountutils.Interface) error { return kubemount.CleanupMountPoint(path, m, true) },
	dropInWithForce: func(path string, m mountutils.Interface) error {
		return kubemount.CleanupMountWithForce(path, m.(mountutils.MounterForceUnmounter), true, time.Minute)
	},
	dropInOwnMounter: func(path string, m mountutils.Interface) error {
		return kubemount.CleanupMountPoint(path, driversMounter{m}, true)
	},
	removeMountPoint: func(path string, _ mountutils.Interface) error {
		return cleanup.RemoveMountPoint(context.Background(), path, cleanup.WithUnmount(mount.RetryBusy(0)))
	},
	unmountTree: func(path string, _ mountutils.Interface) error {
		return mount.UnmountTree(context.Background(), path, mount.RetryBusy(0))
	},
	teardown: func(path string, _ mountutils.Interface) error {
		return cleanup.Teardown(context.Background(), filepath.Dir(path), cleanup.WithUnmount(mount.RetryBusy(0)))
	},
}

func (r request) serve() (string, error) {
	switch r.Verb {
	case "tmpfs":
		return "", mountFilesystem(r.Path, r.Argument)
	case "bind":
		_ = os.MkdirAll(r.Path, 0o755) // fails on a dead FUSE mount, which can still be covered
		return "", unix.Mount(r.Argument, r.Path, "", unix.MS_BIND, "")
	case "read":
		return shows(r.Path), nil
	}
	return "", calls[r.Verb](r.Path, mountutils.NewWithoutSystemd(""))
}

// mountFilesystem mounts a new filesystem, whose file "data" holds its name.
func mountFilesystem(path, name string) error {
	return errors.Join(os.MkdirAll(path, 0o755), unix.Mount(name, path, "tmpfs", 0, ""), os.WriteFile(path+"/data", []byte(name), 0o644))
}

// shows names the filesystem that is seen at path, and the one inside it.
func shows(path string) string {
	outer, _ := os.ReadFile(path + "/data")
	inner, _ := os.ReadFile(path + "/inner/data")
	return strings.TrimSuffix(string(outer)+"+"+string(inner), "+")
}
