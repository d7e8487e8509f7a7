package diagnose

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
)

// ExplainUnmount adds to a mount's last error who holds it, and what to do next. detach is how to ask
// for a lazy unmount, or "" where that would change nothing.
func ExplainUnmount(n *mounttree.Node, err error, found Finding, detach string, notForced bool) error {
	hint := fault.Hint(err)
	switch {
	case errors.Is(err, syscall.EBUSY):
		if notForced {
			err = fault.New(err, err.Error()+"; it was not forced, because its filesystem is also mounted outside the tree", "")
		}
		return ExplainBusy(err, found, detach)
	case errors.Is(err, syscall.EPERM) && hint == "":
		hint = "unmounting needs CAP_SYS_ADMIN"
		if strings.HasPrefix(n.FSType, "fuse") {
			hint += "; a FUSE mount of your own goes with fusermount -u (or fusermount3 -u)"
		}
	case IsUnreachable(err) && len(n.NetworkAncestors()) > 0 && detach != "":
		hint = "it lies inside a network or FUSE mount that does not answer or let us in; " + detach + " to take both"
	case errors.Is(err, syscall.EINVAL):
		hint = cmp.Or(hint, "it is still mounted; in a user namespace, a mount that came from outside is locked: unmount it out there")
		if n.OuterMount != nil && detach != "" {
			hint += ", or " + detach + " to take it with the mount around it"
		}
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOENT):
		hint = cmp.Or(hint, "the mounter lists it but cannot find it; check that it lists and unmounts in the same namespace")
	}
	return fault.New(err, err.Error(), hint)
}

// IsUnreachable reports whether err says that a lookup did not get through to a mount.
func IsUnreachable(err error) bool {
	return fault.IsAny(err, fault.ErrInFlight, syscall.ENOTCONN, syscall.ECONNABORTED, syscall.ESTALE, syscall.EIO,
		syscall.EACCES, syscall.ETIMEDOUT, syscall.EHOSTDOWN, syscall.EHOSTUNREACH)
}

// CommonCause reports whether the cause of a failed unmount lies outside the mount, and so fails
// others too. It lies in the share at that place, or else in the caller's rights and limits.
func CommonCause(n *mounttree.Node, err error) (place string, common bool) {
	if via := n.NearestNetworkAncestor(); via != nil && IsUnreachable(err) && !errors.Is(err, fault.ErrInFlight) {
		return via.Path, true
	}
	return "", fault.IsAny(err, fault.ErrNotPermitted, syscall.ENOSYS, syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM)
}

// MountInsideError is the refusal of a caller that takes no mount inside its target.
func MountInsideError(n *mounttree.Node) error {
	err := fault.Because(syscall.EBUSY, fmt.Sprintf("it has a mount inside, at %q", n.Path), "have whatever made that mount unmount it first")
	return fault.Wrap(err, fault.ErrMountsRemain)
}

// releaseAdvice name no path, which the holder does, so that none is pasted into a shell unquoted.
var releaseAdvice = map[string]string{
	loopDevice:      "release the loop device with losetup -d, after unmounting what is on it",
	swapFile:        "turn the swap file off with swapoff",
	fileBackedMount: "unmount the filesystem that is mounted from a file in it",
	nfsExport:       "withdraw the export with exportfs -u; if the server's cache still holds it, run exportfs -f or stop the NFS server",
}

// ExplainBusy explains an EBUSY. It offers a detach only where a process may let go in the end. What the kernel
// holds would stay, with no path left to release it by.
func ExplainBusy(err error, found Finding, detach string) error {
	text := err.Error()
	var steps []string
	for _, h := range found.Holders {
		step, isKernel := releaseAdvice[h.How]
		if isKernel {
			detach = ""
		} else {
			step = stopUsers
		}
		if !slices.Contains(steps, step) {
			steps = append(steps, step)
		}
	}
	switch {
	case len(found.Holders) > 0:
	case !found.Searched:
		steps = []string{stopUsers}
	case len(found.Limitations) > 0:
		text += "; no holder was found, but " + strings.Join(found.Limitations, ", and ")
		steps = []string{"look for one as root on the host (fuser -vm, swapon, losetup, exportfs)"}
	default:
		text += "; no holder was found, as when it has just let go, or is a system call in progress, a descriptor in transit, or a mount that the table hides"
		steps = []string{"try again"}
	}
	hint := strings.Join(steps, "; ")
	if detach != "" {
		hint += ", or " + detach
	}
	return fault.New(errors.Join(err, heldBy(found.Holders)), text, hint)
}

// ExplainClaimed explains why a block device is not free.
func ExplainClaimed(found Finding) error {
	text, hint := "it is still in use", "unmount or stop what has it, and do not detach its disk before that"
	if !slices.ContainsFunc(found.Holders, func(h Holder) bool { return h.How != openDevice }) {
		text += ", perhaps by a holder that is out of sight: " + strings.Join(append(found.Limitations,
			"it may be a filesystem that is shutting down, or a namespace or detached mount that no process is seen in"), "; or ")
		hint = "look for it as root on the host, and do not detach its disk before it has let go"
	}
	return fault.New(errors.Join(syscall.EBUSY, heldBy(found.Holders)), text, hint)
}

const stopUsers = "stop what uses it"

// PropagationError is the refusal of a mount whose unmount would spread too far. It never advises unmounting by hand, which would take the twin.
func PropagationError(n *mounttree.Node, inMemory, callerRemoves bool) error {
	if n.OuterMount != nil {
		text := fmt.Sprintf("the root is a bind, and the table cannot tell whether the mount at %q is a copy that has to go or the host's own", n.OuterMount.AmbiguousTwin)
		option := "KeepRoot"
		if callerRemoves {
			option = "EmptyMountedRoot"
		}
		return fault.New(fault.ErrPropagation, text, "pass "+option+" to take it and keep the root's bind, or StrictIsolation to leave it")
	}
	text := "its unmount would spread to a mount that has to stay, and the propagation cannot be cut from here"
	if twin := n.ForeignTwin(); twin != "" {
		text = fmt.Sprintf("its unmount would spread to the mount at %q, and the propagation cannot be cut from here", twin)
	} else if n.Root.Strict {
		text = "it covers a shared mount, whose propagation cannot be cut from here"
	}
	hint := "pass Keep with this path to go on with the rest"
	if n.PathInRoot != "" {
		hint = fmt.Sprintf("pass Keep with its path in the root, %q, to go on with the rest", n.PathInRoot)
	}
	switch {
	case n.Parent == nil || n.Parent.Path != n.Path:
	case inMemory:
		hint = "on a real kernel it goes when its mount point is removed, which a fake cannot show"
	case !callerRemoves:
		hint = "use Teardown or RemoveMountPoint, which detach it alone by removing its mount point"
	case n.Path == n.Root.Path:
		hint = "it goes only when its mount point is removed, which has to stay here; pass EmptyMountedRoot to keep it mounted"
	}
	return fault.New(fault.ErrPropagation, text, hint)
}

// StopMounting is the advice for a mount that has arrived during the call.
const StopMounting = "stop whatever mounts there, and try again"
