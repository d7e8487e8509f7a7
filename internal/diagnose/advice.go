package diagnose

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/survey"
)

// ExplainUnmount returns err, the error of the last attempt to unmount n, with its cause and a hint
// on what to do next. found is the result of the holder scan for n.
//
// detachAdvice is the phrase that tells the caller how to ask for a lazy unmount, such as "pass
// Detach", or "" if a lazy unmount would not help. notForced says that the caller passed Force, but n
// was not forced because its filesystem is also mounted outside the tree.
func ExplainUnmount(n *mounttree.Node, err error, found survey.Finding, detachAdvice string, notForced bool) error {
	advice := fault.AdviceFor(err)
	switch {
	case errors.Is(err, syscall.EBUSY):
		if notForced {
			err = fault.New(err, err.Error()+"; it was not forced, because its filesystem is also mounted outside the tree", "")
		}
		return ExplainBusy(err, found, detachAdvice)
	case errors.Is(err, syscall.EPERM) && advice.Plain == "":
		// If the process does have CAP_SYS_ADMIN, package kernel has already set a hint for the other
		// causes of EPERM: a sandbox, another user namespace's mounts, or Force in a user namespace.
		advice.Plain = "unmounting needs CAP_SYS_ADMIN"
		if strings.HasPrefix(n.FSType, "fuse") {
			advice.Plain += "; unmount a FUSE mount of your own with fusermount -u (or fusermount3 -u)"
		}
	case IsUnreachable(err) && len(n.NetworkAncestors()) > 0 && detachAdvice != "":
		// The lookup of n's path failed in a network mount above n. Detaching that network mount also
		// detaches n, and needs no lookup inside it.
		advice.Plain = "it lies inside a network or FUSE mount that is hung or denies access: bring its server back"
		return fault.Offer(fault.Advise(err, advice), detachAdvice+" to unmount both", "Detach")
	case errors.Is(err, syscall.EINVAL):
		// umount2 returns EINVAL for a locked mount: one that was inherited from a more privileged
		// mount namespace (see mount_namespaces(7)). A lazy unmount of the outer mount still removes
		// it. If the path led to a different mount instead, err already has a hint.
		advice.Plain = cmp.Or(advice.Plain,
			"it is still mounted; in a user namespace, a mount that came from outside is locked: unmount it from outside")
		if n.OuterMount != nil && detachAdvice != "" {
			return fault.Offer(fault.Advise(err, advice), detachAdvice+" to unmount it with the mount that contains it", "Detach")
		}
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOENT):
		advice.Plain = cmp.Or(advice.Plain, "the mounter lists it but cannot find it; check that it lists and unmounts in the same namespace")
	}
	return fault.Advise(err, advice)
}

// IsUnreachable reports whether err means that the lookup of a mount's path did not reach the mount:
// a system call is still blocked, or a disk, export or server along the path has failed. EACCES is
// included because an NFSv3 server returns it for an export that has been withdrawn.
func IsUnreachable(err error) bool {
	return fault.IsAny(err, fault.ErrInFlight, syscall.ENOTCONN, syscall.ECONNABORTED, syscall.ESTALE, syscall.EIO,
		syscall.EACCES, syscall.ETIMEDOUT, syscall.EHOSTDOWN, syscall.EHOSTUNREACH)
}

// CommonCause reports whether the failed unmount of n has a cause that will fail other unmounts too,
// so that the caller can report them all as one error. If the cause is a failed network or FUSE mount
// above n, place is that mount's path. If the cause is the process's permissions or resource limits,
// or a missing system call, place is "".
func CommonCause(n *mounttree.Node, err error) (place string, common bool) {
	network := n.NearestNetworkAncestor()
	if network != nil && IsUnreachable(err) && !errors.Is(err, fault.ErrInFlight) {
		return network.Path, true
	}
	return "", fault.IsAny(err, fault.ErrNotPermitted, syscall.ENOSYS, syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM)
}

// MountInsideError returns the error for n, a mount found inside the target of a kubemount cleanup.
// Like mount-utils, kubemount refuses such a target with EBUSY.
func MountInsideError(n *mounttree.Node) error {
	reason := fmt.Sprintf("it has a mount inside, at %q", n.Path)
	err := fault.Because(syscall.EBUSY, reason, "have whatever made that mount unmount it first")
	return fault.Wrap(err, fault.ErrMountsRemain)
}

// PropagationError returns the error for n, a mount that was left because unmounting it would also
// unmount a twin that has to stay. (A twin is a mount that the kernel unmounts together with n, by
// propagation.) The hint never suggests running umount by hand, since that would unmount the twin too.
//
// inMemory says that the mounter is mounttest's fake. callerRemoves says that the call also removes
// mount points, as Teardown does and UnmountTree does not.
func PropagationError(n *mounttree.Node, inMemory, callerRemoves bool) error {
	if n.OuterMount != nil {
		// Making the outer mount a recursive slave would protect the twin. That was not done because the
		// twin may instead be a propagated copy, which would then be left behind.
		text := fmt.Sprintf("the root is a bind, and the mount table does not show whether the mount at %q "+
			"is a propagated copy or the host's own", n.OuterMount.AmbiguousTwin)
		option := "KeepRoot"
		if callerRemoves {
			option = "EmptyMountedRoot"
		}
		return fault.Offer(fault.New(fault.ErrPropagation, text, ""),
			"pass "+option+" to unmount it and keep the root's bind, or StrictIsolation to leave it", option, "StrictIsolation")
	}
	text := "its unmount would propagate to a mount that has to stay"
	if twin := n.ForeignTwin(); twin != "" {
		text = fmt.Sprintf("its unmount would propagate to the mount at %q, which has to stay", twin)
	} else if n.Root.Strict {
		text = "it is stacked on a shared mount, which therefore cannot be made a slave"
	}
	err := fault.New(fault.ErrPropagation, text, "")
	// A mount that is stacked on another has a better remedy than Keep: removing its mount point from
	// a copy of the namespace detaches it without propagating to the twin.
	isStacked := n.Parent != nil && n.Parent.Path == n.Path
	switch {
	case !isStacked:
	case inMemory:
		return fault.New(err, text, "on a real kernel it is detached when its mount point is removed, which a fake cannot show")
	case !callerRemoves:
		return fault.Offer(err, "use Teardown or RemoveMountPoint, which detach it alone by removing its mount point", "Teardown", "RemoveMountPoint")
	case n.Path == n.Root.Path:
		err = fault.Reword(err, text+"; only removing its mount point would detach it, and that has to stay")
		return fault.Offer(err, "pass EmptyMountedRoot to keep it mounted", "EmptyMountedRoot")
	}
	offer := "pass Keep with this path to go on with the rest"
	if n.PathInRoot != "" {
		offer = fmt.Sprintf("pass Keep with its path in the root, %q, to go on with the rest", n.PathInRoot)
	}
	return fault.Advise(err, fault.Advice{Offer: offer, Remedies: []string{"Keep"}, KeepPath: n.PathInRoot})
}

// StopMountingHint is the hint for a mount that was created while the call was running.
const StopMountingHint = "stop whatever mounts there, and try again"
