package remove

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/holders"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
)

// report finds out why an entry that is no mount point could not be removed. A cause that
// is its directory's or its filesystem's is reported once, for all that it stops.
func (w *walker) report(name string, err error) {
	path := w.pathOf(name)
	switch _, isErrno := err.(unix.Errno); { //nolint:errorlint // the others are explained already
	case !isErrno:
		w.fail(path, err)
	case err == unix.EROFS:
		place, cause := w.whyReadOnly()
		w.failAlike(place, place, cause)
	case err == unix.EBUSY || err == unix.ETXTBSY:
		w.fail(path, w.whyBusy(name, err))
	case !isDenial(err):
		w.failAlike("", path, err)
	default:
		if cause := w.directoryDenies(err); cause != nil {
			w.failAlike(string(w.path), path, cause)
		} else if cause := w.entryDenies(name, err); cause != nil {
			w.fail(path, cause)
		} else {
			w.failAlike("", path, w.unseenDenial(err))
		}
	}
}

func because(err error, reason, hint string) error {
	return fault.New(err, err.Error()+": "+reason, hint)
}

func (w *walker) whyReadOnly() (place string, cause error) {
	const isSnapshot = "it is a read-only btrfs snapshot or subvolume"
	var fs unix.Statfs_t
	switch s := w.at.snapshot; {
	case w.fstype != "btrfs" || unix.Fstatfs(w.fd(), &fs) != nil || fs.Flags&unix.ST_RDONLY != 0:
	case s == nil:
		return w.Root.Path, fault.New(unix.EROFS, "it lies in a read-only btrfs snapshot or subvolume, whose top is above the root",
			"make that writable with btrfs property set")
	case w.Unlock:
		return s.path, fault.New(unix.EROFS, isSnapshot+", and could not be made writable", "run as its owner or as root, when no btrfs send is reading it")
	default:
		return s.path, fault.New(unix.EROFS, isSnapshot, "pass Unlock")
	}
	hint := "if it was mounted so, remount it read-write; if not, an error has made it so: see the kernel log (dmesg), and repair it"
	if mounttree.IsNetwork(w.fstype) {
		hint = "it has to be both mounted and served read-write"
	}
	return w.Root.Path, fault.New(unix.EROFS, "the filesystem is read-only", hint)
}

func (w *walker) whyBusy(name string, err error) error {
	switch {
	case strings.HasPrefix(w.fstype, "nfs") && strings.HasPrefix(name, ".nfs"):
		return because(err, "a deleted file is still open, and NFS keeps it under this name until it is closed",
			"stop the process on this machine that has it open, which fuser names, and try again")
	case mounttree.IsNetwork(w.fstype):
		return because(err, "it is in use on its server or by another client, or is a mount point by another path", "close or unmount it there")
	case mounttree.IsKernelInterface(w.fstype):
		return because(err, "it is an object of the kernel's that is in use, as a cgroup with processes is", "end what uses it")
	case !sys.KernelAtLeast(3, 18):
		return because(err, "it is a mount point by another path, or in another namespace",
			"use Teardown for the first, and turn on fs.may_detach_mounts for the second")
	case w.AfterUnmount:
		return because(err, "it has become a mount point by another path", stopMounting)
	}
	return because(err, "it is a mount point by another path", "use Teardown, which takes or names that mount")
}

func isDenial(err error) bool { return err == unix.EACCES || err == unix.EPERM }

// directoryDenies returns nil unless the current directory keeps all its entries from going.
func (w *walker) directoryDenies(err error) error {
	if inTree := w.at.parent != nil; inTree || !w.KeepDir {
		return w.denies(w.fd(), "its directory", unix.W_OK|unix.X_OK, inTree, err)
	}
	return nil
}

// denies looks for the cause of err in the flags and the mode of one file or directory.
func (w *walker) denies(fd int, subject string, access uint32, inTree bool, err error) error {
	st, _ := sys.Stat(fd) // if that fails, so does each of the looks below
	isDir, isOurs := st.Mode&unix.S_IFMT == unix.S_IFDIR, int(st.Uid) == os.Geteuid()
	switch {
	case w.task.View.HasLockFlags(fd):
		reason, byHand := subject+" is immutable or append-only", "clear that with chattr -i -a, which needs CAP_LINUX_IMMUTABLE"
		if !isDir && st.Nlink > 1 {
			return because(err, reason+", and has other hard links, which would be unlocked with it", byHand)
		}
		return because(err, reason, w.unlockOr(byHand, inTree && w.task.View.Capable(unix.CAP_LINUX_IMMUTABLE)))
	case err != unix.EACCES || !isDir:
	case isOurs && st.Mode>>6&access != access:
		return because(err, fmt.Sprintf("%s has mode %03o", subject, st.Mode&0o777), w.unlockOr("change that with chmod u+rwx", inTree))
	case !isOurs && unix.Faccessat(fd, ".", access, 0) == unix.EACCES && !w.task.View.Capable(unix.CAP_DAC_OVERRIDE):
		return because(err, fmt.Sprintf("%s belongs to user %d", subject, st.Uid), "run as that user, or as root with CAP_DAC_OVERRIDE")
	}
	return nil
}

// unlockOr offers Unlock only where it has not been tried, and would work.
func (w *walker) unlockOr(byHand string, wouldWork bool) string {
	if wouldWork && !w.Unlock {
		return "pass Unlock"
	}
	return byHand
}

func (w *walker) entryDenies(name string, err error) error {
	pin, pinErr := w.pinEntry(name)
	if pinErr != nil {
		return nil
	}
	defer sys.Close(pin)
	if cause := w.denies(pin, "it", unix.R_OK|unix.X_OK, true, err); cause != nil || err != unix.EPERM {
		return cause
	}
	entry, _ := sys.Stat(pin)
	dir, _ := sys.Stat(w.fd())
	switch me := os.Geteuid(); {
	case dir.Mode&unix.S_ISVTX != 0 && int(entry.Uid) != me && int(dir.Uid) != me && !w.task.View.Capable(unix.CAP_FOWNER):
		return because(err, fmt.Sprintf("it belongs to user %d, and its directory is sticky", entry.Uid), "run as that user, or as root with CAP_FOWNER")
	case slices.Contains(holders.SwapFiles(w.task), w.pathOf(name)):
		return because(err, "it is a swap file in use", "turn it off with swapoff")
	case w.fstype == "btrfs" && entry.Ino == sys.SubvolumeInode:
		return because(err, "it is a btrfs subvolume that is the default one or is being sent, or Linux is older than 4.18", "delete it with btrfs subvolume delete, which says more")
	}
	return nil
}

func (w *walker) unseenDenial(err error) error {
	switch {
	case mounttree.IsNetwork(w.fstype):
		return because(err, "its server refuses", "check the rights there; an NFS server may take root for nobody (root_squash)")
	case mounttree.IsKernelInterface(w.fstype):
		return because(err, "it is a part of "+w.fstype+", a kernel interface", "check the path")
	}
	return because(err, "no mode or flag that can be seen forbids it",
		"look for a security module or seccomp filter that does, or an owner that this user namespace does not map")
}
