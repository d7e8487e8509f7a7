package host

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// The new root is built over /proc/driver because it always exists and hides
// nothing that has to be bound in.
const stage = "/proc/driver"

var (
	programs = []string{"/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"}
	devices  = []string{"null", "zero", "random", "urandom", "tty", "fuse"}
)

func build(cfg Config) error {
	if err := mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	if err := mount("throwaway", stage, "tmpfs", 0, "mode=755"); err != nil {
		return err
	}
	for _, step := range []func() error{addFiles, addKernel, addDevices, cfg.addMachine, pivot, raiseLoopback} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func addFiles() error {
	for _, dir := range []string{"etc", "root", "run", "tmp", "var/lib", "var/tmp"} {
		if err := os.MkdirAll(filepath.Join(stage, dir), 0o755); err != nil {
			return err
		}
	}
	return errors.Join(
		os.Chmod(stage+"/tmp", 0o777|fs.ModeSticky),
		os.WriteFile(stage+"/etc/passwd", []byte("root:x:0:0::/root:/bin/sh\n"), 0o644),
		os.WriteFile(stage+"/etc/group", []byte("root:x:0:\n"), 0o644),
		os.WriteFile(stage+"/etc/hosts", []byte("127.0.0.1 localhost\n"), 0o644),
	)
}

// addKernel must run while the old root is still there: a user namespace may
// mount proc and sysfs only where it can already see them.
func addKernel() error {
	if err := mountNew("proc", "/proc", 0, ""); err != nil {
		return err
	}
	// Only loop devices are looked up in sysfs, so a host can do without it.
	_ = mountNew("sysfs", "/sys", unix.MS_RDONLY, "")
	return bindReadOnly(stage+"/proc/sys", stage+"/proc/sys")
}

func addDevices() error {
	err := errors.Join(
		mountNew("tmpfs", "/dev", 0, "mode=755"),
		mountNew("devpts", "/dev/pts", 0, "newinstance,ptmxmode=666"),
		mountNew("tmpfs", "/dev/shm", 0, ""),
		os.Symlink("pts/ptmx", stage+"/dev/ptmx"),
		os.Symlink("/proc/self/fd", stage+"/dev/fd"),
	)
	for _, name := range devices {
		err = errors.Join(err, addDevice("/dev/"+name))
	}
	return err
}

func addDevice(path string) error {
	var st unix.Stat_t
	if exists := unix.Stat(path, &st) == nil; !exists || unix.Mknod(stage+path, st.Mode, int(st.Rdev)) == nil {
		return nil
	}
	return bindReadOnly(path, stage+path) // a user namespace cannot make nodes
}

func (cfg Config) addMachine() error {
	for _, path := range programs {
		if err := expose(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	for _, path := range cfg.ReadOnly {
		if err := bindReadOnly(path, stage+path); err != nil {
			return err
		}
	}
	if cfg.Scratch == "" {
		return nil
	}
	return bind(cfg.Scratch, stage+ScratchDir)
}

func expose(path string) error {
	if target, err := os.Readlink(path); err == nil {
		return os.Symlink(target, stage+path)
	}
	return bindReadOnly(path, stage+path)
}

func pivot() error {
	if err := pivotInto(stage); err != nil {
		return err
	}
	return mount("", "/", "", unix.MS_REC|unix.MS_SHARED, "")
}

func pivotInto(root string) error {
	if err := os.Chdir(root); err != nil {
		return err
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return fmt.Errorf("pivot_root: %w", err)
	}
	if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
		return fmt.Errorf("drop the old root: %w", err)
	}
	return os.Chdir("/")
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("raise the loopback interface: %w", err)
	}
	defer unix.Close(socket)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}

func mountNew(fstype, path string, flags uintptr, data string) error {
	if err := os.MkdirAll(stage+path, 0o755); err != nil {
		return err
	}
	return mount(fstype, stage+path, fstype, flags, data)
}

func bind(source, target string) error {
	if err := MakeMountPoint(source, target); err != nil {
		return err
	}
	return mount(source, target, "", unix.MS_BIND|unix.MS_REC, "")
}

func bindReadOnly(source, target string) error {
	if err := bind(source, target); err != nil {
		return err
	}
	// A remount would leave submounts writable; mount_setattr (Linux 5.12) does not.
	err := unix.MountSetattr(unix.AT_FDCWD, target, unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
	if err != nil {
		return fmt.Errorf("make %q read-only (needs Linux 5.12): %w", source, err)
	}
	return nil
}

// MakeMountPoint creates target, unless it exists, as a directory or an empty
// file, whichever source can be bound on.
func MakeMountPoint(source, target string) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	if _, err := os.Lstat(target); err == nil {
		return nil
	}
	if info.IsDir() {
		return os.MkdirAll(target, 0o755)
	}
	return errors.Join(os.MkdirAll(filepath.Dir(target), 0o755), os.WriteFile(target, nil, 0o644))
}

func mount(source, target, fstype string, flags uintptr, data string) error {
	if err := unix.Mount(source, target, fstype, flags, data); err != nil {
		return fmt.Errorf("mount %q on %q: %w", source, target, err)
	}
	return nil
}
