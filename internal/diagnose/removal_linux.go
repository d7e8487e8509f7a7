package diagnose

import (
	"cmp"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// An Entry is a name that is no mount point, and could not be removed.
type Entry struct {
	Task   *worker.Task
	Root   string
	FSType string
	Path   string
	// Dir is its open directory, and InTree says that this is the root or lies below that.
	Dir    int
	InTree bool
	// OpenPath opens the entry itself.
	OpenPath func() (int, error)
	// Snapshot is the path of the read-only btrfs subvolume in the tree that it lies in, or "".
	Snapshot string
	// These follow the removal's request.
	KeepDir, Unlock, AfterUnmount bool
}

// Explain finds out why the removal gave an errno. It returns the path to name for that: the
// entry's, or that of the filesystem or snapshot which is read-only.
func (e Entry) Explain(err error) (place string, cause error) {
	switch err {
	case unix.EROFS:
		return e.whyReadOnly()
	case unix.EBUSY, unix.ETXTBSY:
		return e.Path, e.whyBusy(err)
	case unix.EACCES, unix.EPERM:
		if e.InTree || !e.KeepDir {
			cause = e.denialByFlagsOrMode(e.Dir, "its directory", unix.W_OK|unix.X_OK, e.InTree, err)
		}
		if cause == nil {
			cause = cmp.Or(e.denialByEntry(err), e.unexplainedDenial(err))
		}
		return e.Path, cause
	}
	return e.Path, err
}

func (e Entry) whyReadOnly() (place string, cause error) {
	const isSnapshot = "it is a read-only btrfs snapshot or subvolume"
	var fs unix.Statfs_t
	switch {
	case e.FSType != "btrfs" || unix.Fstatfs(e.Dir, &fs) != nil || fs.Flags&unix.ST_RDONLY != 0:
	case e.Snapshot == "":
		return e.Root, fault.New(unix.EROFS, "it lies in a read-only btrfs snapshot or subvolume, whose top is above the root",
			"make that writable with btrfs property set")
	case e.Unlock:
		return e.Snapshot, fault.New(unix.EROFS, isSnapshot+", and could not be made writable", "run as its owner or as root, when no btrfs send is reading it")
	default:
		return e.Snapshot, fault.New(unix.EROFS, isSnapshot, "pass Unlock")
	}
	hint := "if it was mounted so, remount it read-write; if not, an error has made it so: see the kernel log (dmesg), and repair it"
	if mounttree.IsNetwork(e.FSType) {
		hint = "it has to be both mounted and served read-write"
	}
	return e.Root, fault.New(unix.EROFS, "the filesystem is read-only", hint)
}

func (e Entry) whyBusy(err error) error {
	switch {
	case strings.HasPrefix(e.FSType, "nfs") && strings.HasPrefix(path.Base(e.Path), ".nfs"):
		return fault.Because(err, "a deleted file is still open, and NFS keeps it under this name until it is closed",
			"stop the process on this machine that has it open, which fuser names, and try again")
	case mounttree.IsNetwork(e.FSType):
		return fault.Because(err, "it is in use on its server or by another client, or is a mount point by another path", "close or unmount it there")
	case mounttree.IsKernelInterface(e.FSType):
		return fault.Because(err, "it is an object of the kernel's that is in use, as a cgroup with processes is", "end what uses it")
	case !sys.KernelAtLeast(3, 18):
		return fault.Because(err, "it is a mount point by another path, or in another namespace",
			"use Teardown for the first, and turn on fs.may_detach_mounts for the second")
	case e.AfterUnmount:
		return fault.Because(err, "it has become a mount point by another path", StopMounting)
	}
	return fault.Because(err, "it is a mount point by another path", "use Teardown, which takes or names that mount")
}

const orInUserNamespace = "; if it is a subordinate ID (/etc/subuid), as in a rootless container store, run in that user namespace"

// denialByFlagsOrMode looks for the cause of err in the flags and the mode of one file or directory.
func (e Entry) denialByFlagsOrMode(fd int, subject string, access uint32, inTree bool, err error) error {
	st, _ := sys.Stat(fd) // if that fails, so does each of the looks below
	isDir, isOurs := st.Mode&unix.S_IFMT == unix.S_IFDIR, int(st.Uid) == os.Geteuid()
	switch {
	case e.Task.Namespace.HasLockFlags(fd):
		reason, byHand := subject+" is immutable or append-only", "clear that with chattr -i -a, which needs CAP_LINUX_IMMUTABLE"
		if !isDir && st.Nlink > 1 {
			return fault.Because(err, reason+", and has other hard links, which would be unlocked with it", byHand)
		}
		return fault.Because(err, reason, e.unlockOr(byHand, inTree && e.Task.Namespace.Capable(unix.CAP_LINUX_IMMUTABLE)))
	case err != unix.EACCES || !isDir:
	case isOurs && st.Mode>>6&access != access:
		return fault.Because(err, fmt.Sprintf("%s has mode %03o", subject, st.Mode&0o777), e.unlockOr("change that with chmod u+rwx", inTree))
	case !isOurs && unix.Faccessat(fd, ".", access, 0) == unix.EACCES && !e.Task.Namespace.Capable(unix.CAP_DAC_OVERRIDE):
		return fault.Because(err, fmt.Sprintf("%s belongs to user %d", subject, st.Uid), "run as that user, or as root with CAP_DAC_OVERRIDE"+orInUserNamespace)
	}
	return nil
}

// unlockOr offers Unlock only where it has not been tried, and would work.
func (e Entry) unlockOr(byHand string, wouldWork bool) string {
	if wouldWork && !e.Unlock {
		return "pass Unlock"
	}
	return byHand
}

func (e Entry) denialByEntry(err error) error {
	pin, pinErr := e.OpenPath()
	if pinErr != nil {
		return nil
	}
	defer sys.Close(pin)
	if cause := e.denialByFlagsOrMode(pin, "it", unix.R_OK|unix.X_OK, true, err); cause != nil || err != unix.EPERM {
		return cause
	}
	entry, _ := sys.Stat(pin)
	dir, _ := sys.Stat(e.Dir)
	switch me := os.Geteuid(); {
	case dir.Mode&unix.S_ISVTX != 0 && int(entry.Uid) != me && int(dir.Uid) != me && !e.Task.Namespace.Capable(unix.CAP_FOWNER):
		return fault.Because(err, fmt.Sprintf("it belongs to user %d, and its directory is sticky", entry.Uid), "run as that user, or as root with CAP_FOWNER"+orInUserNamespace)
	case slices.Contains(leadingPaths((&procfs{task: e.Task}).read("swaps")), e.Path):
		return fault.Because(err, "it is a swap file in use", "turn it off with swapoff")
	case e.FSType == "btrfs" && entry.Ino == sys.SubvolumeInode:
		return fault.Because(err, "it is a btrfs subvolume that is the default one or is being sent, or Linux is older than 4.18", "delete it with btrfs subvolume delete, which says more")
	}
	return nil
}

func (e Entry) unexplainedDenial(err error) error {
	switch {
	case mounttree.IsNetwork(e.FSType):
		return fault.Because(err, "its server refuses", "check the rights there; an NFS server may take root for nobody (root_squash)")
	case mounttree.IsKernelInterface(e.FSType):
		return fault.Because(err, "it is a part of "+e.FSType+", a kernel interface", "check the path")
	}
	return fault.Because(err, "no mode or flag that can be seen forbids it",
		"look for a security module or seccomp filter that does, or an owner that this user namespace does not map")
}
