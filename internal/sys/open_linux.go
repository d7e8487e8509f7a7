package sys

import (
	"cmp"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
)

const pinDir = unix.O_PATH | unix.O_DIRECTORY

func openat2(dir int, path string, flags int, resolve uint64) (int, error) {
	how := unix.OpenHow{Flags: uint64(flags | unix.O_CLOEXEC), Resolve: resolve}
	return openat2Call.try(func() (int, error) { return unix.Openat2(dir, path, &how) })
}

// OpenPathDir opens the directory at an absolute path of any length, through no
// symlink. Where it meets one it fails with ELOOP or ENOTDIR.
func OpenPathDir(path string) (int, error) {
	dir, err := openat2(unix.AT_FDCWD, path, pinDir, unix.RESOLVE_NO_SYMLINKS)
	if !unavailable(err) && err != unix.ENAMETOOLONG {
		return dir, err
	}
	dir, err = Open(unix.AT_FDCWD, "/", pinDir)
	for name := range strings.SplitSeq(path, "/") {
		if err == nil && name != "" {
			parent := dir
			dir, err = Open(parent, name, pinDir|unix.O_NOFOLLOW)
			Close(parent)
		}
	}
	return dir, err
}

// OpenPathParent is PinDir for the directory that holds the last element of a clean path.
func OpenPathParent(path string) (dir int, name string, err error) {
	parent, name := mounttree.Split(path)
	dir, err = OpenPathDir(parent)
	return dir, name, err
}

// OpenPathSubdir opens the directory name in dir, which is on that mount, and returns the mount that
// it is on: 0 where there are no mount IDs. On anything else, a symlink included, it fails with ENOTDIR.
func (v *Namespace) OpenPathSubdir(dir int, mount uint64, name string) (fd int, on uint64, err error) {
	fd, err = openat2(dir, name, pinDir|unix.O_NOFOLLOW, unix.RESOLVE_NO_XDEV)
	if err != unix.EXDEV && !unavailable(err) {
		return fd, mount, err
	}
	if fd, err = Open(dir, name, pinDir|unix.O_NOFOLLOW); err != nil || mount == 0 {
		return fd, 0, err
	}
	if on, err = v.MountID(fd); err != nil {
		Close(fd)
	}
	return fd, on, err
}

// OpenPathAbs is Pin for a clean absolute path that has no symlinks in its parents.
func OpenPathAbs(path string) (int, error) {
	dir, name, err := OpenPathParent(path)
	if err != nil || name == "" {
		return dir, err
	}
	defer Close(dir)
	return OpenPath(dir, name)
}

// OpenPathBelow opens the directory at a relative path of any length, through no symlink
// and no mount. It has no fallback for kernels without openat2.
func OpenPathBelow(dir int, path string) (int, error) {
	pin, err := Dup(dir)
	for err == nil && path != "" {
		end := len(path)
		if end >= unix.PathMax {
			end = strings.LastIndexByte(path[:unix.PathMax], '/')
		}
		above := pin
		pin, err = openat2(above, path[:end], unix.O_PATH, unix.RESOLVE_NO_XDEV|unix.RESOLVE_NO_SYMLINKS)
		Close(above)
		path = strings.TrimPrefix(path[end:], "/")
	}
	return pin, err
}

// OpenPathInMount is Pin for a single element or "..", and is the boundary check: it
// fails with EXDEV if name is on another mount than dir, which is never asked anything.
func (v *Namespace) OpenPathInMount(dir int, name string) (int, error) {
	fd, err := openat2(dir, name, unix.O_PATH|unix.O_NOFOLLOW, unix.RESOLVE_NO_XDEV)
	if unavailable(err) {
		return v.pinByMountID(dir, name)
	}
	return fd, err
}

const resolveCached = 0x20 // Linux 5.12

// MayBeMountedElsewhere reports whether name may be a mount point in another namespace, or by
// another path. It is false for one that shows a mount here, which the kernel refuses to remove.
func MayBeMountedElsewhere(dir int, name string) bool {
	// For a file this fails with ENOTDIR only once the lookup has passed, and so saves a descriptor.
	pin, err := openat2(dir, name, pinDir|unix.O_NOFOLLOW, unix.RESOLVE_NO_XDEV|resolveCached)
	if err == unix.EAGAIN {
		pin, err = OpenPathIfNeverMounted(dir, name)
	}
	if err == nil {
		Close(pin)
	}
	return err != nil && err != unix.ENOTDIR && err != unix.EXDEV && err != unix.ENOENT
}

// OpenPathIfNeverMounted is Pin for an entry that is no mount point by any path, in any
// namespace. It fails with EXDEV if a mount shows there, and with EAGAIN if it cannot
// rule out one that does not. It has no fallback for kernels before 5.12.
func OpenPathIfNeverMounted(dir int, name string) (int, error) {
	// Under RESOLVE_NO_XDEV a lockless lookup gives up at any entry that is mounted on,
	// through whichever mount. RESOLVE_CACHED turns that into EAGAIN, as it does a
	// cache miss, or a mount made anywhere on the machine during the lookup.
	const flags, tries = unix.O_PATH | unix.O_NOFOLLOW, 8
	for range tries {
		pin, err := openat2(dir, name, flags, unix.RESOLVE_NO_XDEV|resolveCached)
		if err != unix.EAGAIN {
			return pin, err
		}
		if pin, err = openat2(dir, name, flags, unix.RESOLVE_NO_XDEV); err != nil {
			return -1, err
		}
		Close(pin)
	}
	return -1, unix.EAGAIN
}

// OpenDirInMount is PinInMount for a directory that is to be listed. On anything
// else, a symlink included, it fails with ENOTDIR.
func (v *Namespace) OpenDirInMount(dir int, name string) (int, error) {
	// One openat2 with O_DIRECTORY would do, but older kernels trigger an automount
	// before RESOLVE_NO_XDEV refuses it.
	pin, err := v.OpenPathInMount(dir, name)
	if err != nil {
		return -1, err
	}
	defer Close(pin)
	return ReopenDir(pin)
}

// ReopenDir opens the very directory that was pinned, whatever has been
// mounted on it since.
func ReopenDir(pin int) (int, error) { return Open(pin, ".", unix.O_RDONLY|unix.O_DIRECTORY) }

// pinByMountID stands in for RESOLVE_NO_XDEV (Linux 5.6). Device numbers cannot:
// a bind from the same disk keeps its number, and a btrfs subvolume changes it.
func (v *Namespace) pinByMountID(dir int, name string) (int, error) {
	pin, err := OpenPath(dir, name)
	if IsUnopenableMountRoot(dir, err) {
		return -1, unix.EXDEV
	} else if err != nil {
		return -1, err
	}
	here, hereErr := v.MountID(dir)
	there, thereErr := v.MountID(pin)
	if hereErr == nil && thereErr == nil && there == here {
		return pin, nil
	}
	Close(pin)
	return -1, cmp.Or(hereErr, thereErr, error(unix.EXDEV))
}

// IsUnopenableMountRoot reports whether Pin failed for a name in dir the way it does on the
// root of an NFSv3 mount whose export has been deleted or withdrawn.
func IsUnopenableMountRoot(dir int, pinErr error) bool {
	if pinErr != unix.ESTALE && pinErr != unix.EACCES {
		return false
	}
	self, err := OpenPath(dir, ".") // or is it dir that refuses?
	if err == nil {
		Close(self)
	}
	return err == nil
}

// IsMountPoint reports whether something is mounted on name in dir.
func (v *Namespace) IsMountPoint(dir int, name string) (bool, error) {
	pin, err := v.OpenPathInMount(dir, name)
	if err == unix.EXDEV {
		return true, nil
	}
	if err == nil {
		Close(pin)
	}
	return false, err
}

// HidesNoMount reports whether it is sure that the mount point name in dir is a file or an
// empty directory, so that no mount can lie hidden there. It looks through a bind of dir
// that has none of its mounts and is attached nowhere (Linux 5.2, CAP_SYS_ADMIN).
func HidesNoMount(dir int, name string) bool {
	const flags = unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC | unix.AT_EMPTY_PATH
	bare, err := openTreeCall.try(func() (int, error) { return unix.OpenTree(dir, "", flags) })
	if err != nil {
		return false
	}
	defer Close(bare)
	beneath, err := Open(bare, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW)
	if err != nil {
		return err == unix.ENOTDIR
	}
	defer Close(beneath)
	empty := true
	err = ReadDir(beneath, make([]byte, 512), func(DirEntry) bool {
		empty = false
		return false
	})
	return empty && err == nil
}

const lockFlags = 0x10 | 0x20 // immutable, append-only

// HasLockFlags reports whether a file or directory is known to be immutable or append-only.
// fd may be a pin.
func (v *Namespace) HasLockFlags(fd int) bool {
	return v.ifLocked(fd, func(int, uint32) bool { return true })
}

// ifLocked opens no device or FIFO, since that can have effects.
func (v *Namespace) ifLocked(fd int, use func(file int, flags uint32) bool) bool {
	st, err := Stat(fd)
	if kind := st.Mode & unix.S_IFMT; err != nil || kind != unix.S_IFDIR && kind != unix.S_IFREG {
		return false
	}
	path, err := v.ProcFDPath(fd)
	if err != nil {
		return false
	}
	file, err := Open(unix.AT_FDCWD, path, unix.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return false
	}
	defer Close(file)
	flags, err := unix.IoctlGetUint32(file, unix.FS_IOC_GETFLAGS)
	return err == nil && flags&lockFlags != 0 && use(file, flags)
}
