package sys

import (
	"cmp"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
)

// This file opens paths without following symlinks or entering other mounts by accident.
//
// The functions named OpenPath... return O_PATH descriptors (see open(2)). Such a descriptor cannot
// be read or written. It keeps referring to the same file on the same mount, even if the path is
// later renamed, replaced by a symlink or mounted over. It keeps that mount busy until it is closed.

// pathDirFlags are the open flags for an O_PATH descriptor of a directory.
const pathDirFlags = unix.O_PATH | unix.O_DIRECTORY

// resolveCached is the RESOLVE_CACHED flag of openat2(2), added in Linux 5.12. It makes the call
// fail with EAGAIN unless the lookup can be completed from the kernel's cache alone.
const resolveCached = 0x20

// openat2 calls openat2(2), adding O_CLOEXEC to flags. It fails with ENOSYS before Linux 5.6.
func openat2(dir FD, path string, flags int, resolve uint64) (FD, error) {
	how := unix.OpenHow{Flags: uint64(flags | unix.O_CLOEXEC), Resolve: resolve}
	return own(openat2Call.try(func() (int, error) { return unix.Openat2(dir.Int(), path, &how) }))
}

// OpenPath returns an O_PATH descriptor of name in dir. If name is a symlink, the descriptor refers
// to the symlink itself. If name is a mount point, the descriptor refers to the root directory of
// the topmost mount. The filesystem is not asked to open the file, so this works on a hung NFS or
// FUSE mount. O_DIRECTORY is left out because it would trigger an automount.
func OpenPath(dir FD, name string) (FD, error) { return Open(dir, name, unix.O_PATH|unix.O_NOFOLLOW) }

// OpenPathDir returns an O_PATH descriptor of the directory at an absolute path, which may be longer
// than PATH_MAX. It fails with ELOOP or ENOTDIR if any element of the path is a symlink, so that a
// directory that was replaced by a symlink cannot redirect the caller.
func OpenPathDir(path string) (FD, error) {
	dir, err := openat2(Cwd, path, pathDirFlags, unix.RESOLVE_NO_SYMLINKS)
	if !isSyscallUnavailable(err) && err != unix.ENAMETOOLONG {
		return dir, err
	}
	// openat2 is unavailable, or the path is too long for one call. Open one element at a time.
	dir, err = Open(Cwd, "/", pathDirFlags)
	for name := range strings.SplitSeq(path, "/") {
		if err == nil && name != "" {
			err = dir.Replace(Open(dir, name, pathDirFlags|unix.O_NOFOLLOW))
		}
	}
	return dir, err
}

// OpenPathParent returns an O_PATH descriptor of the parent directory of a clean absolute path, and
// the path's last element. It fails if the parent's path contains a symlink.
func OpenPathParent(path string) (dir FD, name string, err error) {
	parent, name := mounttree.Split(path)
	dir, err = OpenPathDir(parent)
	return dir, name, err
}

// OpenPathSubdir returns an O_PATH descriptor of the directory name in dir, and the ID of the mount
// that the descriptor is on. That ID differs from dirMountID, the ID of dir's mount, if name is a
// mount point. On a system that gives no mount IDs, dirMountID must be 0 and the result is 0 too.
// OpenPathSubdir fails with ENOTDIR if name is a symlink or any other non-directory.
func (ns *Namespace) OpenPathSubdir(dir FD, dirMountID uint64, name string) (fd FD, mountID uint64, err error) {
	// If the open succeeds with RESOLVE_NO_XDEV, name is on dir's mount and no ID needs to be read.
	fd, err = openat2(dir, name, pathDirFlags|unix.O_NOFOLLOW, unix.RESOLVE_NO_XDEV)
	if err != unix.EXDEV && !isSyscallUnavailable(err) {
		return fd, dirMountID, err
	}
	if fd, err = Open(dir, name, pathDirFlags|unix.O_NOFOLLOW); err != nil || dirMountID == 0 {
		return fd, 0, err
	}
	if mountID, err = ns.MountID(fd); err != nil {
		fd.Close()
	}
	return fd, mountID, err
}

// OpenPathAbs returns an O_PATH descriptor of the file at a clean absolute path. It fails if one of
// the parent directories is a symlink. If the last element is a symlink, it opens the symlink itself.
func OpenPathAbs(path string) (FD, error) {
	dir, name, err := OpenPathParent(path)
	if err != nil || name == "" {
		return dir, err
	}
	defer dir.Close()
	return OpenPath(dir, name)
}

// OpenPathBelow returns an O_PATH descriptor of the directory at a path relative to dir. The path
// may be longer than PATH_MAX. The call fails if the path contains a symlink or a mount point. It
// also fails where openat2 is unavailable, as it has no fallback.
func OpenPathBelow(dir FD, path string) (FD, error) {
	fd, err := Dup(dir)
	for err == nil && path != "" {
		// Each call to openat2 gets as many whole elements as fit in PATH_MAX.
		end := len(path)
		if end >= unix.PathMax {
			end = strings.LastIndexByte(path[:unix.PathMax], '/')
		}
		err = fd.Replace(openat2(fd, path[:end], unix.O_PATH, unix.RESOLVE_NO_XDEV|unix.RESOLVE_NO_SYMLINKS))
		path = strings.TrimPrefix(path[end:], "/")
	}
	return fd, err
}

// OpenPathInMount returns an O_PATH descriptor of name in dir, and fails with EXDEV if name is on a
// different mount than dir. name is a single path element or "..". A symlink is not followed.
//
// This is the check that keeps the removal walk out of other mounts, including bind mounts from the
// same disk. With RESOLVE_NO_XDEV (see openat2(2)) the kernel refuses to enter the other mount, so a
// hung filesystem there cannot block the call.
//
// Where openat2 is unavailable (before Linux 5.6, or in a sandbox), OpenPathInMount compares mount
// IDs from fdinfo, name_to_handle_at or statx instead. If none of those gives an ID, it fails with
// ErrNoMountID, and the removal is refused.
func (ns *Namespace) OpenPathInMount(dir FD, name string) (FD, error) {
	fd, err := openat2(dir, name, unix.O_PATH|unix.O_NOFOLLOW, unix.RESOLVE_NO_XDEV)
	if isSyscallUnavailable(err) {
		return ns.openPathComparingMountIDs(dir, name)
	}
	return fd, err
}

// openPathComparingMountIDs is the fallback for RESOLVE_NO_XDEV. It opens name in dir with O_PATH,
// and fails with EXDEV unless the new descriptor has the same mount ID as dir.
//
// Comparing st_dev, as "rm --one-file-system" does, would be wrong in both directions. A bind mount
// from the same disk has the same st_dev, and would be emptied. A btrfs subvolume has a different
// st_dev although it is not a mount, and would be left behind.
func (ns *Namespace) openPathComparingMountIDs(dir FD, name string) (FD, error) {
	fd, err := OpenPath(dir, name)
	if IsUnopenableMountRoot(dir, err) {
		return FD{}, unix.EXDEV
	} else if err != nil {
		return FD{}, err
	}
	dirMountID, dirErr := ns.MountID(dir)
	entryMountID, entryErr := ns.MountID(fd)
	if dirErr == nil && entryErr == nil && entryMountID == dirMountID {
		return fd, nil
	}
	fd.Close()
	return FD{}, cmp.Or(dirErr, entryErr, error(unix.EXDEV))
}

// IsUnopenableMountRoot reports whether lookupErr, the error from looking up a name in dir, suggests
// that the name is the mount point of a broken NFSv3 mount. Even an O_PATH open of such a mount
// fails: with ESTALE if the exported directory was deleted, and with EACCES if the export was
// withdrawn. umount2 can still unmount it.
func IsUnopenableMountRoot(dir FD, lookupErr error) bool {
	if lookupErr != unix.ESTALE && lookupErr != unix.EACCES {
		return false
	}
	// The same errors occur if dir itself is stale or not searchable. Opening "." fails then too.
	self, err := OpenPath(dir, ".")
	self.Close()
	return err == nil
}

// ReopenDir opens the directory that the O_PATH descriptor pathFD refers to, for reading its entries.
// A lookup of "." does not enter a mount that was placed on the directory after pathFD was opened.
func ReopenDir(pathFD FD) (FD, error) { return Open(pathFD, ".", unix.O_RDONLY|unix.O_DIRECTORY) }

// IsMountPoint reports whether a lookup of name in dir enters another mount.
func (ns *Namespace) IsMountPoint(dir FD, name string) (bool, error) {
	fd, err := ns.OpenPathInMount(dir, name)
	fd.Close()
	if err == unix.EXDEV {
		return true, nil
	}
	return false, err
}

// MayBeMountedElsewhere reports whether name in dir may be a mount point that is not visible through
// dir: in another mount namespace, or under another bind mount of the same directory. Callers ask
// before they remove an entry, because the removal would detach other namespaces' mounts on it.
//
// The result is true whenever the kernel cannot rule that out, and so always before Linux 5.12. It
// is false if name is missing. It is also false if a mount on name is visible through dir, because
// the kernel refuses to remove such an entry.
func MayBeMountedElsewhere(dir FD, name string) bool {
	// This is a fast path for the cached lookup that OpenPathIfNotMountPoint explains. O_DIRECTORY
	// saves opening and closing a descriptor for each regular file: the kernel returns ENOTDIR only
	// after the lookup has succeeded, so ENOTDIR also proves that nothing is mounted on name.
	fd, err := openat2(dir, name, pathDirFlags|unix.O_NOFOLLOW, unix.RESOLVE_NO_XDEV|resolveCached)
	if err == unix.EAGAIN {
		fd, err = OpenPathIfNotMountPoint(dir, name)
	}
	fd.Close()
	return err != nil && err != unix.ENOTDIR && err != unix.EXDEV && err != unix.ENOENT
}

// OpenPathIfNotMountPoint returns an O_PATH descriptor of name in dir, provided that name is not
// currently a mount point under any path in any mount namespace. It fails with EXDEV if a mount on
// name is visible through dir, and with EAGAIN if it cannot rule out a mount that is not visible.
// It always fails before Linux 5.12.
//
// This relies on an undocumented detail of the kernel. With RESOLVE_NO_XDEV, the lockless (RCU) path
// walk gives up at any dentry that has a mount on it, in whichever namespace (__follow_mount_rcu in
// fs/namei.c). With RESOLVE_CACHED, the kernel then returns EAGAIN instead of redoing the walk with
// locks.
func OpenPathIfNotMountPoint(dir FD, name string) (FD, error) {
	// EAGAIN has two harmless causes as well: name is not in the dentry cache, or some mount on the
	// machine changed during the lookup. So try several times before returning EAGAIN.
	const tries = 8
	const flags = unix.O_PATH | unix.O_NOFOLLOW
	for range tries {
		fd, err := openat2(dir, name, flags, unix.RESOLVE_NO_XDEV|resolveCached)
		if err != unix.EAGAIN {
			return fd, err
		}
		// An ordinary lookup brings name into the cache, and gives EXDEV for a visible mount.
		if fd, err = openat2(dir, name, flags, unix.RESOLVE_NO_XDEV); err != nil {
			return FD{}, err
		}
		fd.Close()
	}
	return FD{}, unix.EAGAIN
}

// CloneMount returns an O_PATH descriptor of the directory dir in a new bind mount, which has no
// submounts, is attached to no path, and lasts until the descriptor is closed. That needs Linux 5.2,
// CAP_SYS_ADMIN, and a mount in the calling thread's namespace.
func CloneMount(dir FD) (FD, error) {
	const flags = unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC | unix.AT_EMPTY_PATH
	return own(openTreeCall.try(func() (int, error) { return unix.OpenTree(dir.Int(), "", flags) }))
}

// IsEmptyDir reports whether name in dir is a directory without entries. It fails with ENOTDIR if name
// is a symlink or any other non-directory.
func IsEmptyDir(dir FD, name string) (bool, error) {
	fd, err := Open(dir, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW)
	if err != nil {
		return false, err
	}
	defer fd.Close()
	empty := true
	err = ReadDir(fd, make([]byte, 512), func(DirEntry) bool {
		empty = false
		return false
	})
	return empty && err == nil, err
}

// HidesNoMount reports whether the mount point name in dir is, underneath its mounts, an empty
// directory or a non-directory. If so, no mount can be hidden below it, as a/b is here:
//
//	mount -t tmpfs tmpfs a/b
//	mount -t tmpfs tmpfs a
//
// To see underneath, HidesNoMount uses CloneMount. On any failure it returns false.
func HidesNoMount(dir FD, name string) bool {
	bind, err := CloneMount(dir)
	if err != nil {
		return false
	}
	defer bind.Close()
	empty, err := IsEmptyDir(bind, name)
	return empty || err == unix.ENOTDIR
}
