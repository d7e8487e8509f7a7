package sys

import "golang.org/x/sys/unix"

// GrantOwnerAccess gives a directory's owner all rights to it, and reports
// whether that changed it. fd may be a pin.
func (v *View) GrantOwnerAccess(fd int) bool {
	st, err := Stat(fd)
	if err != nil || st.Mode&unix.S_IFMT != unix.S_IFDIR || st.Mode&unix.S_IRWXU == unix.S_IRWXU {
		return false
	}
	path, err := v.PathOf(fd) // fchmod takes no pin, and an unreadable directory gives nothing better
	return err == nil && unix.Chmod(path, st.Mode&^unix.S_IFMT|unix.S_IRWXU) == nil
}

const lockFlags = 0x10 | 0x20 // immutable, append-only

// HasLockFlags reports whether a file or directory is known to be immutable or append-only.
// fd may be a pin.
func (v *View) HasLockFlags(fd int) bool {
	return v.ifLocked(fd, func(int, uint32) bool { return true })
}

// ClearLockFlags clears the immutable and append-only flags, and reports whether
// that changed anything. It leaves a file with other hard links alone, because
// they share the flags. fd may be a pin.
func (v *View) ClearLockFlags(fd int) bool {
	return v.ifLocked(fd, func(file int, flags uint32) bool {
		st, err := Stat(file)
		return err == nil && (st.Mode&unix.S_IFMT == unix.S_IFDIR || st.Nlink <= 1) &&
			unix.IoctlSetPointerInt(file, unix.FS_IOC_SETFLAGS, int(flags&^lockFlags)) == nil
	})
}

// ifLocked opens no device or FIFO, since that can have effects.
func (v *View) ifLocked(fd int, use func(file int, flags uint32) bool) bool {
	st, err := Stat(fd)
	if kind := st.Mode & unix.S_IFMT; err != nil || kind != unix.S_IFDIR && kind != unix.S_IFREG {
		return false
	}
	path, err := v.PathOf(fd)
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
