package survey

import (
	"slices"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
)

// Holder describes something that keeps a mount busy. It has the same fields as mount.Holder, which
// documents them, so that one type converts to the other.
type Holder = struct {
	How       string
	PID       int
	Command   string
	Namespace string
	Device    string
	Pod       string
	Container string
	Service   string
	Path      string
}

// These are the values of Holder.How. Package mount exports and documents them.
const (
	HowOpenFile         = "open file"
	HowWorkingDirectory = "working directory"
	HowRootDirectory    = "root directory"
	HowMapping          = "mapping"
	HowBoundSocket      = "bound socket"
	HowLoopDevice       = "loop device"
	HowSwapFile         = "swap file"
	HowNFSExport        = "NFS export"
	HowFileBackedMount  = "file-backed mount"
	HowMount            = "mount"
	HowStackedDevice    = "stacked device"
	HowOpenNamespace    = "open namespace"
	// Only an open with O_EXCL claims a device, and /proc does not show that flag, so a process that has
	// the device open may be harmless.
	HowOpenDevice = "open device"
	HowUnknown    = "unknown"
)

// maxHolders is the most holders that are recorded for one mount, mount point or device.
const maxHolders = 10

// A Finding says what uses one mount, mount point or block device.
type Finding struct {
	Holders []Holder
	// Searched reports whether holders were looked for. It is false for a mount that is not in the
	// kernel's mount table, such as a mount of a fake mounter.
	Searched bool
	// Limitations lists the reasons why the survey may have missed a holder, worded for an error.
	Limitations []string
}

// Add adds those of other's holders and limitations that f lacks, up to ten holders in all.
func (f *Finding) Add(other Finding) {
	for _, h := range other.Holders {
		f.addHolder(h)
	}
	for _, reason := range other.Limitations {
		if !slices.Contains(f.Limitations, reason) {
			f.Limitations = append(f.Limitations, reason)
		}
	}
}

func (f *Finding) addHolder(h Holder) {
	if len(f.Holders) < maxHolders && !slices.Contains(f.Holders, h) {
		f.Holders = append(f.Holders, h)
	}
}

// A Scope says what a teardown takes away, for FindUsers. Its functions take a path through a root.
type Scope struct {
	Roots    []mounttree.Root       // only their Path and KeepRoot are set
	IsKept   func(path string) bool // the entry stays, with all its contents
	Unmounts func(path string) bool // the mounts on the entry go
	Removes  func(path string) bool // the entry goes, with all its contents
}

// A Doubt is a reason why FindUsers may have missed a user.
type Doubt struct {
	Reason, Hint string
	Suspects     []Holder // the processes that could not be inspected, if they can be seen
}

// A Root is a directory or file that is about to be deleted, together with everything below it.
type Root struct {
	Path    string
	MountID uint64 // the ID of the mount that contains the root's entries
}

// A Request says what ForRemoval is to find.
type Request struct {
	Roots []Root
	// Dependents asks for Report.Dependents, and Entries for Report.Entries.
	Dependents, Entries bool
	// Deferred lists the mount points that will be deleted from a copy of the namespace. The kernel does
	// not protect the caller's own mounts on those, so Report.Entries includes their users.
	Deferred []mounttree.DeferredMountPoint
	// Walk calls visit with the path of every entry of the roots. ForRemoval uses it only to search for
	// the image of a loop device whose path leads nowhere.
	Walk func(visit func(path string)) error

	// Listing, if it has the whole table, saves reading the caller's table again. The caller must have
	// changed no mount, and waited for nothing, since it was made.
	Listing kernel.Listing
	// Earlier is a report on the same roots from the same call, or nil. Whatever cannot have changed
	// since then is not read again.
	Earlier *Report
}

// A Report says what would be lost if the roots were deleted. The paths of entries in it start with
// the path of a root, even if a mount refers to the entry by another path.
type Report struct {
	// Entries has each entry on which another namespace has a mount, which deleting the entry would
	// detach. If the entry has holders, such a mount is in use, or may be for the reasons in Limitations.
	Entries map[string]Finding
	// Dependents lists the mounts and loop devices that store their data in a root.
	Dependents []Dependent

	memory memory
}

// A Dependent pairs a mount or a loop device with one entry of a root that holds its data. With /data
// as the root, each of these commands makes one or more:
//
//	mount --bind /data/dir /elsewhere
//	mount -t overlay -o upperdir=/data/upper,... overlay /elsewhere
//	losetup -f /data/disk.img
type Dependent struct {
	Entry string
	Role  Role
	// IsHidden is set if a mount in the caller's namespace hides Entry, which could not be examined.
	IsHidden bool
	// Links lists the symlinks in the roots through which the mount's options name Entry. Without them,
	// a later call might not find Entry again.
	Links []string
	// Users names the mount or the loop device, and the processes for whose sake it counts.
	Users Finding

	// Mount is nil for a loop device that no mount is known to use.
	Mount *mounttree.Node
	// IsOwn is set if Mount is in the caller's own mount table.
	IsOwn bool
	// On is the entry of a root whose deletion would detach Mount, unless Mount is the caller's own.
	On string
	// IsIdle is set if On is set, and nothing is lost if Mount is detached in that way.
	IsIdle bool
}

// A Role says what an entry is to the mount that depends on it. Its value is a phrase for error
// messages, as in "it is a layer of a mount that stays".
type Role string

// These are the possible roles.
const (
	Source      Role = "the source"        // the source directory of a bind mount, or a btrfs subvolume
	SourceFile  Role = "the source file"   // the source of a bind mount, if it is not a directory
	Layer       Role = "a layer"           // a lower, upper or work directory of an overlay
	BackingFile Role = "the backing store" // a loop device's file, or the source of EROFS, eCryptfs or FUSE
)
