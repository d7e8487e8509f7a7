package unmount

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/holders"
	"github.com/teardown/teardown/internal/mounttree"
)

// explain adds to a mount's last error who holds it, and what to do next.
func (e *engine) explain(n *mounttree.Node, found *holders.Findings) error {
	h := e.records.of(n).history
	err, detach := h.err, e.request.detachOffer(h)
	if errors.Is(err, syscall.EBUSY) {
		text := err.Error()
		if e.request.Force != Never && n.IsNetwork() && !e.tree.MayForce(n) {
			text += "; it was not forced, because its filesystem is also mounted outside the tree"
		}
		return explainBusy(err, text, found.For(n.ID), detach)
	}
	hint := fault.Hint(err)
	switch {
	case errors.Is(err, syscall.EPERM) && hint == "":
		hint = "unmounting needs CAP_SYS_ADMIN"
		if strings.HasPrefix(n.FSType, "fuse") {
			hint += "; a FUSE mount of your own goes with fusermount -u (or fusermount3 -u)"
		}
	case isUnreachable(err) && len(n.SharesAround()) > 0 && detach != "":
		hint = "it lies inside a network or FUSE mount that does not answer or let us in; " + detach + " to take both"
	case errors.Is(err, syscall.EINVAL):
		if hint == "" {
			hint = "it is still mounted; in a user namespace, a mount that came from outside is locked: unmount it out there"
		}
		if n.Enclosure != nil && detach != "" {
			hint += ", or " + detach + " to take it with the mount around it"
		}
	case isDoubtful(err) && hint == "":
		hint = "the mounter lists it but cannot find it; check that it lists and unmounts in the same namespace"
	}
	return fault.New(err, err.Error(), hint)
}

// detachOffer is empty where passing Detach would change nothing.
func (p Policy) detachOffer(h history) string {
	switch {
	case p.Detach.given(h) != Never, errors.Is(h.err, fault.ErrPlainOnly):
		return ""
	case p.Detach == IfBlocked:
		return "pass Detach with AsFallback"
	}
	return "pass Detach"
}

// releases name no path, which the holder does, so that none is pasted into a shell unquoted.
var releases = map[string]string{
	holders.LoopDevice: "release the loop device with losetup -d, after unmounting what is on it",
	holders.SwapFile:   "turn the swap file off with swapoff",
	holders.NFSExport:  "withdraw the export with exportfs -u; if the server's cache still holds it, run exportfs -f or stop the NFS server",
}

// explainBusy offers a detach only where a process may let go in the end. What the kernel
// holds would stay, with no path left to release it by.
func explainBusy(err error, text string, found holders.Finding, detach string) error {
	var steps []string
	for _, h := range found.Holders {
		step, isKernel := releases[h.How]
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
	case len(found.Blind) > 0:
		text += "; no holder was found, but " + strings.Join(found.Blind, ", and ")
		steps = []string{"look for one as root on the host (fuser -vm, swapon, losetup, exportfs)"}
	default:
		text += "; no holder was found, as when it has just let go, or is a system call in progress, a descriptor in transit, or a mount that the table hides"
		steps = []string{"try again"}
	}
	hint := strings.Join(steps, "; ")
	if detach != "" {
		hint += ", or " + detach
	}
	return holders.Attach(fault.New(err, text, hint), found.Holders)
}

const stopUsers = "stop what uses it"

// uncuttable never advises unmounting by hand, which would take the twin.
func (r *Request) uncuttable(n *mounttree.Node) error {
	text := "its unmount would spread to a mount that has to stay, and the propagation cannot be cut from here"
	if twin := n.ForeignTwin(); twin != "" {
		text = fmt.Sprintf("its unmount would spread to the mount at %q, and the propagation cannot be cut from here", twin)
	} else if r.Strict {
		text = "it covers a shared mount, whose propagation cannot be cut from here"
	}
	hint := "pass Keep with this path to go on with the rest"
	if n.PathInRoot != "" {
		hint = fmt.Sprintf("pass Keep with its path in the root, %q, to go on with the rest", n.PathInRoot)
	}
	switch {
	case n.Parent == nil || n.Parent.Path != n.Path:
	case r.InMemory:
		hint = "on a real kernel it goes when its mount point is removed, which a fake cannot show"
	case r.Removes == nil:
		hint = "use Teardown or RemoveMountPoint, which detach it alone by removing its mount point"
	case n.Path == r.Root.Path:
		hint = "it goes only when its mount point is removed, which has to stay here; pass EmptyMountedRoot to keep it mounted"
	}
	return fault.New(fault.ErrPropagation, text, hint)
}
