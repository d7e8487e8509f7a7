package sys

import "golang.org/x/sys/unix"

// lockFlags are the inode flags that prevent deletion even by uid 0: FS_IMMUTABLE_FL ("chattr +i")
// and FS_APPEND_FL ("chattr +a"). See ioctl_iflags(2).
const lockFlags = 0x10 | 0x20

// HasLockFlags reports whether the file or directory fd is immutable or append-only. It returns
// false if the flags cannot be read. fd may be an O_PATH descriptor.
func (ns *Namespace) HasLockFlags(fd FD) bool {
	return ns.withLockedFile(fd, func(FD, uint32) bool { return true })
}

// withLockedFile calls use if fd is immutable or append-only, and returns use's result. In every
// other case it returns false. It gives use the inode's flags and a read-only descriptor of the
// file, because ioctl(2) does not work on an O_PATH descriptor.
func (ns *Namespace) withLockedFile(fd FD, use func(file FD, flags uint32) bool) bool {
	// Open only directories and regular files. Opening a device or a FIFO can have side effects.
	st, err := Stat(fd)
	if kind := st.Mode & unix.S_IFMT; err != nil || kind != unix.S_IFDIR && kind != unix.S_IFREG {
		return false
	}
	path, err := ns.ProcFDPath(fd)
	if err != nil {
		return false
	}
	file, err := Open(Cwd, path, unix.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return false
	}
	defer file.Close()
	flags, err := unix.IoctlGetUint32(file.Int(), unix.FS_IOC_GETFLAGS)
	return err == nil && flags&lockFlags != 0 && use(file, flags)
}
