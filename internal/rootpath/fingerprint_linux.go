package rootpath

import (
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
)

// A fingerprint is what is recorded about a file or directory in order to recognise it later.
type fingerprint struct {
	// Identity is the mount ID, device and inode number. File is zero for the root directory of a network
	// mount, and on a filesystem that has shut down.
	sys.Identity
	// uniqueMountID is the mount ID that the kernel never reuses (Linux 6.8), or 0 if it is unknown. An
	// ordinary mount ID can be given to a new mount right after an unmount.
	uniqueMountID uint64
	// birthTime is the file's creation time in nanoseconds, or 0 if it is unknown. It tells the file
	// from a newer file that has been given the same inode number.
	birthTime int64
	// overlayHandle is the file handle of a file on an overlay, or "". It is compared instead of the
	// inode number, which can change on an overlay.
	overlayHandle string
	// isHidden is set if a mount hid the file. The fingerprint is then that of the parent directory,
	// with the inode number that the parent's entry gives, or 0 if that is unknown.
	isHidden bool
	notDir   bool

	// fstype and isMountRoot are the arguments that takeFingerprint was given, and is given again.
	fstype      string
	isMountRoot bool
}

// takeFingerprint returns the fingerprint of the file that fd refers to. fstype is the type of the
// file's filesystem, and isMountRoot says whether the file is the root directory of a mount.
//
// In two cases only the mount is identified, without an inode number. The root directory of a network
// mount is never statted, because the stat would block if the server is dead. And an XFS that has shut
// down, or an overlay on one, fails every stat with EIO. The mount is enough there, because nothing on
// such a filesystem can be renamed.
func takeFingerprint(ns *sys.Namespace, fd sys.FD, fstype string, isMountRoot bool) (f fingerprint, err error) {
	f.fstype, f.isMountRoot = fstype, isMountRoot
	isNetworkMountRoot := isMountRoot && mounttree.IsNetwork(fstype)
	if !isNetworkMountRoot {
		f.Identity, err = ns.Identify(fd, "")
	}
	if isNetworkMountRoot || err == unix.EIO && sys.HasShutDown(fd) {
		f.File, f.uniqueMountID = sys.FileID{}, sys.UniqueMountIDByHandle(fd)
		f.MountID, err = ns.MountID(fd)
		return f, err
	}
	if err != nil {
		return f, err
	}
	f.uniqueMountID, f.birthTime, f.notDir, err = sys.UniqueMountIDAndBirthTime(fd)
	if !mounttree.IsPlainLocal(fstype) {
		// Trust the birth time only on well-known local filesystems. On an overlay it changes when the
		// file is copied to the upper layer, and a server may report any value.
		f.birthTime = 0
	}
	if fstype == "overlay" {
		f.overlayHandle = sys.OverlayHandle(fd)
	}
	return f, err
}

// check returns the fingerprint that fd has now, and ErrReplaced unless fd refers to the file of f, on
// the same mount.
func (f fingerprint) check(ns *sys.Namespace, fd sys.FD) (fingerprint, error) {
	now, err := takeFingerprint(ns, fd, f.fstype, f.isMountRoot)
	haveUniqueIDs := now.uniqueMountID != 0 && f.uniqueMountID != 0
	sameMount := now.MountID == f.MountID && (!haveUniqueIDs || now.uniqueMountID == f.uniqueMountID)
	if err == nil && (!sameMount || !f.isSameFile(now)) {
		err = ErrReplaced
	}
	return now, err
}

func (f fingerprint) isSameFile(now fingerprint) bool {
	switch {
	case now.File == sys.FileID{}: // Only the mount could be identified, and that is enough.
		return true
	case f.isHidden:
		// A btrfs subvolume has a device number of its own, and its directory entry shows a different inode
		// number than stat does. So there is nothing to compare.
		return f.File.Inode == 0 || now.File.Device != f.File.Device || now.File == f.File
	case f.overlayHandle != "" && now.overlayHandle != "":
		return now.overlayHandle == f.overlayHandle
	}
	return now.File == f.File && now.birthTime == f.birthTime
}

// needsDescriptor reports whether the file has to be held open for its inode number to last.
//
// FAT, and an overlay with xino=off, can give a file a new inode number after the inode has left the
// kernel's cache, and the root would then seem to have been replaced. So a descriptor is needed on every
// filesystem other than ext4, XFS, btrfs, tmpfs and network mounts, unless an overlay gives a file handle
// to compare instead. An overlay gives no such handle before Linux 6.6 or in a user namespace. The root
// directory of a mount never leaves the cache.
func (f fingerprint) needsDescriptor() bool {
	return !f.isMountRoot && f.overlayHandle == "" && !mounttree.IsPlainLocal(f.fstype) && !mounttree.IsNetwork(f.fstype)
}
