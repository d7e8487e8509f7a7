package mount

import (
	"fmt"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/survey"
)

// These are the values of Holder.How. Later versions may add others.
const (
	// A process uses the mount in one of these ways.
	HowOpenFile         = survey.HowOpenFile         // "open file"
	HowWorkingDirectory = survey.HowWorkingDirectory // "working directory"
	HowRootDirectory    = survey.HowRootDirectory    // "root directory"
	HowMapping          = survey.HowMapping          // "mapping": a mapped file, or its program
	HowBoundSocket      = survey.HowBoundSocket      // "bound socket"

	// The kernel uses a file on the busy mount. A loop device can also be attached to a file that was
	// to be deleted, or to the awaited device.
	HowLoopDevice      = survey.HowLoopDevice      // "loop device"
	HowSwapFile        = survey.HowSwapFile        // "swap file"
	HowNFSExport       = survey.HowNFSExport       // "NFS export"
	HowFileBackedMount = survey.HowFileBackedMount // "file-backed mount": the source of EROFS or eCryptfs

	// A mount needs the files that were to be deleted, or the awaited device. Or it may be in use,
	// because a process in its namespace could not be inspected.
	HowMount = survey.HowMount // "mount"

	// Only [WaitReleased] names these: a device-mapper or md device that is built on the device; a
	// process that has the device open; and a process that keeps a mount namespace open, in which the
	// device is mounted and no process is left.
	HowStackedDevice = survey.HowStackedDevice // "stacked device"
	HowOpenDevice    = survey.HowOpenDevice    // "open device"
	HowOpenNamespace = survey.HowOpenNamespace // "open namespace"

	// Only an error of cleanup.Users names this: a process that could not be inspected.
	HowUnknown = survey.HowUnknown // "unknown"
)

// A Holder is something that keeps a mount busy, or uses files that are to be deleted.
type Holder struct {
	// How says what kind of holder this is: [HowOpenFile] or another of the How constants.
	How string
	// PID and Command identify the process, even if only one of its threads is the holder. For a
	// [HowMount] in another mount namespace, they identify some process in that namespace.
	PID     int
	Command string
	// Namespace is set if the mount that is held is in another mount namespace. It names that
	// namespace, as in "mnt:[4026532301]", unless there is no right to read the name.
	Namespace string
	// Device is the path of a holder that is not a process: the loop device, such as "/dev/loop3",
	// the stacked device, the swap file, the exported directory, or the mount point.
	Device string
	// Pod, Container and Service say what the process belongs to, as far as its cgroup tells: a pod's UID,
	// the first 12 digits of a container's ID, and a systemd unit such as "kubelet.service".
	Pod       string
	Container string
	Service   string
	// Path is the file or directory that is used. Only cleanup.Users sets it.
	Path string
}

// String describes the holder in a few words, with the command quoted.
func (h Holder) String() string {
	if used := h.Path; used != "" {
		h.Path = ""
		return h.String() + " uses " + fault.Quote(used)
	}
	process := fmt.Sprintf("PID %d %q", h.PID, h.Command)
	for _, owner := range [][2]string{{"container", h.Container}, {"pod", h.Pod}, {"service", h.Service}} {
		if owner[1] != "" {
			process += " in " + owner[0] + " " + fault.Quote(owner[1])
		}
	}
	switch {
	case h.Device != "" && h.PID != 0 && h.Namespace == "":
		return fmt.Sprintf("%s %s of %s", h.How, fault.Quote(h.Device), process)
	case h.Device != "" && h.PID != 0:
		return fmt.Sprintf("%s %s in namespace %s, of %s", h.How, fault.Quote(h.Device), h.Namespace, process)
	case h.Device != "" && h.Namespace != "":
		return fmt.Sprintf("%s %s, on a copy in namespace %s", h.How, fault.Quote(h.Device), h.Namespace)
	case h.Device != "":
		return h.How + " " + fault.Quote(h.Device)
	case h.Namespace != "":
		return fmt.Sprintf("%s (%s, on a copy in namespace %s)", process, h.How, h.Namespace)
	}
	return fmt.Sprintf("%s (%s)", process, h.How)
}
