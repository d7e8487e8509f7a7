package remove

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/survey"
	"github.com/teardown/teardown/internal/sys"
)

// explain looks for the cause of err, the errno from removing the entry name, which is no mount point.
// It returns an error with that cause and a hint. An errno other than those below is returned unchanged.
//
// place is the path that the error should name. It is the entry's path, except for EROFS, where it
// is the root or the read-only snapshot, because every entry in there fails in the same way.
func (w *walker) explain(name string, err error) (place string, cause error) {
	switch err {
	case unix.EROFS:
		return w.whyReadOnly()
	case unix.EBUSY, unix.ETXTBSY:
		return w.pathOf(name), w.whyBusy(name, err)
	case unix.EACCES, unix.EPERM:
		// Removing an entry needs write and search permission on its parent directory (see unlink(2)).
		// The parent of a root that is only being emptied does not matter.
		if !w.isAboveTop() || !w.KeepDir {
			cause = w.denialByFlagsOrMode(w.dir.fd, "its directory", unix.W_OK|unix.X_OK, !w.isAboveTop(), err)
		}
		if cause == nil {
			cause = cmp.Or(w.denialByEntry(name, err), w.unexplainedDenial(err))
		}
		return w.pathOf(name), cause
	}
	return w.pathOf(name), err
}

// whyReadOnly explains EROFS, and returns the path to name in the error. It tells three causes
// apart: a read-only filesystem, a read-only btrfs subvolume that starts above the root, and one at
// or below the root. Unlock can make only the last of these writable.
func (w *walker) whyReadOnly() (place string, cause error) {
	const isSnapshot = "it is a read-only btrfs snapshot or subvolume"
	// If btrfs returns EROFS although it is mounted read-write, the subvolume is read-only.
	var fs unix.Statfs_t
	isWritableBtrfs := w.Root.FSType == "btrfs" && unix.Fstatfs(w.dir.fd.Int(), &fs) == nil && fs.Flags&unix.ST_RDONLY == 0
	switch snapshot := w.dir.snapshot; {
	case !isWritableBtrfs: // the whole filesystem is read-only; see below
	case snapshot == nil:
		return w.Root.Path, fault.New(unix.EROFS, "it lies in a read-only btrfs snapshot or subvolume, whose top is above the root",
			"make that writable with btrfs property set")
	case w.Unlock:
		return string(w.path[:snapshot.pathLen]), fault.New(unix.EROFS, isSnapshot+", and could not be made writable",
			"run as its owner or as root, when no btrfs send is reading it")
	default:
		return string(w.path[:snapshot.pathLen]), w.offerUnlock(fault.New(unix.EROFS, isSnapshot, "make it writable with btrfs property set"), true)
	}
	hint := "if it was mounted so, remount it read-write; if not, an error has made it so: see the kernel log (dmesg), and repair it"
	if mounttree.IsNetwork(w.Root.FSType) {
		hint = "it has to be both mounted and served read-write"
	}
	return w.Root.Path, fault.New(unix.EROFS, "the filesystem is read-only", hint)
}

// whyBusy explains EBUSY or ETXTBSY from unlink or rmdir. On a local filesystem, the cause is that
// the same directory entry is a mount point under another path, through a bind of a directory above
// it. Package cleanup itself reports two further causes of EBUSY: a mount whose data is stored in
// the entry, and a mount on the entry that is in use in another namespace.
func (w *walker) whyBusy(name string, err error) error {
	switch {
	case strings.HasPrefix(w.Root.FSType, "nfs") && strings.HasPrefix(name, ".nfs"):
		// When an open file is deleted, the NFS client renames it to .nfsXXXX until it is closed. Removing
		// such a "silly renamed" file gives EBUSY (see unlink(2)).
		return fault.Because(err, "a deleted file is still open, and NFS keeps it under this name until it is closed",
			"stop the process on this machine that has it open, which fuser names, and try again")
	case mounttree.IsNetwork(w.Root.FSType):
		return fault.Because(err, "it is in use on its server or by another client, or is a mount point by another path",
			"close or unmount it there")
	case mounttree.IsKernelInterface(w.Root.FSType):
		return fault.Because(err, "it is an object of the kernel's that is in use, as a cgroup with processes is", "end what uses it")
	case !sys.KernelAtLeast(3, 18):
		// Before Linux 3.18, a mount in another namespace also prevents the removal of its mount point
		// (see mount_namespaces(7)). RHEL 7 lifts that restriction if fs.may_detach_mounts is set.
		err = fault.Because(err, "it is a mount point by another path, or in another namespace", "turn on fs.may_detach_mounts for the second")
		return fault.Offer(err, "use Teardown for the first", "Teardown", "EnsureMayDetachMounts")
	case w.AfterUnmount:
		// The call found no such mount when it unmounted the tree, so the mount is new.
		return fault.Because(err, "it has become a mount point by another path", diagnose.StopMountingHint)
	}
	return fault.Offer(fault.Because(err, "it is a mount point by another path", ""), "use Teardown, which unmounts or names that mount", "Teardown")
}

// orInUserNamespace ends the hints about a file that belongs to another user.
const orInUserNamespace = "; if it is a subordinate ID (/etc/subuid), as in a rootless container store, run in that user namespace"

// denialByFlagsOrMode returns an explanation of err, an EACCES or EPERM, if the inode flags, mode or
// owner of the file or directory fd can account for it. Otherwise it returns nil.
//
// name is what the error text calls fd: "it" or "its directory". access is the permission that the
// removal needs on fd if fd is a directory, as a mask of R_OK, W_OK and X_OK. inTree says that fd is
// at or below the root; Unlock changes nothing outside the root.
func (w *walker) denialByFlagsOrMode(fd sys.FD, name string, access uint32, inTree bool, err error) error {
	st, _ := sys.Stat(fd) // if Stat fails, st is zero and no case below returns an explanation
	isDir := st.Mode&unix.S_IFMT == unix.S_IFDIR
	isOurs := int(st.Uid) == os.Geteuid()
	ownerPermissions := st.Mode >> 6
	switch {
	case w.task.Namespace.HasLockFlags(fd):
		reason := name + " is immutable or append-only"
		byHand := "clear that with chattr -i -a, which needs CAP_LINUX_IMMUTABLE"
		// The flags belong to the inode, so clearing them affects every hard link, including any
		// outside the root. Unlock is therefore not offered for a file with several links.
		if !isDir && st.Nlink > 1 {
			return fault.Because(err, reason+", and has other hard links, which would be unlocked with it", byHand)
		}
		return w.offerUnlock(fault.Because(err, reason, byHand), inTree && w.task.Namespace.Capable(unix.CAP_LINUX_IMMUTABLE))
	case err != unix.EACCES || !isDir:
		// The remaining causes are the permission bits of a directory, which give only EACCES.
	case isOurs && ownerPermissions&access != access:
		return w.offerUnlock(fault.Because(err, fmt.Sprintf("%s has mode %03o", name, st.Mode&0o777), "change that with chmod u+rwx"), inTree)
	case !isOurs && unix.Faccessat(fd.Int(), ".", access, 0) == unix.EACCES && !w.task.Namespace.Capable(unix.CAP_DAC_OVERRIDE):
		return fault.Because(err, fmt.Sprintf("%s belongs to user %d", name, st.Uid),
			"run as that user, or as root with CAP_DAC_OVERRIDE"+orInUserNamespace)
	}
	return nil
}

// offerUnlock adds Unlock to err's advice, if that option would work and the caller has not passed it already.
func (w *walker) offerUnlock(err error, wouldWork bool) error {
	if wouldWork && !w.Unlock {
		return fault.Offer(err, "pass Unlock", "Unlock")
	}
	return err
}

// denialByEntry returns an explanation of err, an EACCES or EPERM, if the entry itself can account
// for it. Otherwise it returns nil. It checks the entry's flags, mode and owner, and then three more
// causes of EPERM: another user's entry in a sticky directory (see unlink(2)), an active swap file
// (see may_delete in fs/namei.c), and a btrfs subvolume that rmdir cannot delete.
func (w *walker) denialByEntry(name string, err error) error {
	pathFD, openErr := w.openPath(name)
	if openErr != nil {
		return nil
	}
	defer pathFD.Close()
	// A directory has to be listed before it can be emptied, which needs read and search permission.
	if cause := w.denialByFlagsOrMode(pathFD, "it", unix.R_OK|unix.X_OK, true, err); cause != nil || err != unix.EPERM {
		return cause
	}
	entry, _ := sys.Stat(pathFD)
	dir, _ := sys.Stat(w.dir.fd)
	me := os.Geteuid()
	isSticky := dir.Mode&unix.S_ISVTX != 0
	ownsEntryOrDir := int(entry.Uid) == me || int(dir.Uid) == me
	switch {
	case isSticky && !ownsEntryOrDir && !w.task.Namespace.Capable(unix.CAP_FOWNER):
		return fault.Because(err, fmt.Sprintf("it belongs to user %d, and its directory is sticky", entry.Uid),
			"run as that user, or as root with CAP_FOWNER"+orInUserNamespace)
	case survey.IsSwapFile(w.task, w.pathOf(name)):
		return fault.Because(err, "it is a swap file in use", "turn it off with swapoff")
	case w.Root.FSType == "btrfs" && entry.Ino == sys.SubvolumeInode:
		return fault.Because(err, "it is a btrfs subvolume that is the default one or is being sent, or Linux is older than 4.18",
			"delete it with btrfs subvolume delete, which says more")
	}
	return nil
}

// unexplainedDenial returns the error for an EACCES or EPERM that no flag, mode or owner accounts
// for. It names the likely cause for the filesystem's type: a server's refusal, a kernel interface
// such as sysfs, or else a security policy or an unmapped owner.
func (w *walker) unexplainedDenial(err error) error {
	switch {
	case mounttree.IsNetwork(w.Root.FSType):
		return fault.Because(err, "its server refuses", "check the rights there; an NFS server may treat root as nobody (root_squash)")
	case mounttree.IsKernelInterface(w.Root.FSType):
		return fault.Because(err, "it is a part of "+w.Root.FSType+", a kernel interface", "check the path")
	}
	return fault.Because(err, "no mode or flag that can be seen forbids it",
		"look for a security module or seccomp filter that does, or an owner that this user namespace does not map")
}
