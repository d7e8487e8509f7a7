package diagnose

import (
	"errors"
	"slices"
	"strings"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/survey"
)

// stopUsers is the advice for a holder that is a process, or that is unknown.
const stopUsers = "stop what uses it"

// releaseAdvice says how to release each kind of holder that is part of the kernel, by Holder.How.
// The texts contain no path, so that nobody pastes an unquoted path into a shell. The path is in the
// Holder.
var releaseAdvice = map[string]string{
	survey.HowLoopDevice:      "release the loop device with losetup -d, after unmounting what is on it",
	survey.HowSwapFile:        "turn the swap file off with swapoff",
	survey.HowFileBackedMount: "unmount the filesystem that is mounted from a file in it",
	survey.HowNFSExport: "withdraw the export with exportfs -u; " +
		"if the server's cache still holds it, run exportfs -f or stop the NFS server",
}

// ExplainBusy returns err, an EBUSY, with the holders in found attached and a hint on how to release
// them. If no holder was found, the error's text says why that may be.
//
// detachAdvice, such as "pass Detach", is added to the hint unless one of the holders is part of the
// kernel. A process may eventually close its files, but a loop device or swap file would stay in use
// after a lazy unmount, with no path left to release it by.
func ExplainBusy(err error, found survey.Finding, detachAdvice string) error {
	text := err.Error()
	var steps []string
	for _, h := range found.Holders {
		step, heldByKernel := releaseAdvice[h.How]
		if heldByKernel {
			detachAdvice = ""
		} else {
			step = stopUsers
		}
		if !slices.Contains(steps, step) {
			steps = append(steps, step)
		}
	}
	switch {
	case len(found.Holders) > 0: // steps already has the advice for each holder
	case !found.Searched:
		steps = []string{stopUsers}
	case len(found.Limitations) > 0:
		text += "; no holder was found, but " + strings.Join(found.Limitations, ", and ")
		steps = []string{"look for one as root on the host (fuser -vm, swapon, losetup, exportfs)"}
	default:
		// The scan saw every process and found nothing. Either the holder has just released the mount,
		// or /proc does not tie the holder to a mount. That is so for a system call in progress, a
		// descriptor in transit over a Unix socket, a child mount that is not in this mount table, a
		// uprobe, and a binfmt_misc interpreter.
		text += "; no holder was found, as when it has just let go, or is a system call in progress, " +
			"a descriptor in transit, or a mount that the table hides"
		steps = []string{"try again"}
	}
	err = fault.New(errors.Join(err, heldBy(found.Holders)), text, strings.Join(steps, "; "))
	return fault.Offer(err, detachAdvice, "Detach")
}

// ExplainClaimed returns the EBUSY error for a block device that is still in use, with the holders in
// found attached.
func ExplainClaimed(found survey.Finding) error {
	text := "it is still in use"
	hint := "unmount or stop what uses it, and do not detach its disk before that"
	// A process that merely has the device open may have no claim on it. If the scan found nothing
	// else, the error says that the real holder may be one that the scan cannot see.
	hasCertainHolder := slices.ContainsFunc(found.Holders, func(h survey.Holder) bool { return h.How != survey.HowOpenDevice })
	if !hasCertainHolder {
		text += ", perhaps by a holder that the scan cannot see: " + strings.Join(append(found.Limitations,
			"it may be a filesystem that is frozen (fsfreeze) or is shutting down, "+
				"or a namespace or detached mount that no process is seen in"), "; or ")
		hint = "look for it as root on the host, and do not detach its disk before the device is released"
	}
	return fault.New(errors.Join(syscall.EBUSY, heldBy(found.Holders)), text, hint)
}

// ExplainEntryInUse returns the EBUSY error for an entry that cannot be deleted, because that would
// detach a mount which is in use. detachAdvice is as for ExplainBusy.
func ExplainEntryInUse(found survey.Finding, detachAdvice string) error {
	reason := "to remove it would detach a mount that is in use"
	if len(found.Limitations) > 0 {
		reason = "to remove it would detach a mount that may be in use: " + strings.Join(found.Limitations, ", and ")
	}
	return ExplainBusy(fault.Because(syscall.EBUSY, reason, ""), found, detachAdvice)
}

// Held returns an EBUSY error with that text and hint, and with the holders in found attached. The text
// gains the reasons, if any, why a holder is only suspected.
func Held(found survey.Finding, text, hint string) error {
	if len(found.Limitations) > 0 {
		text += "; the mount may be in use: " + strings.Join(found.Limitations, ", and ")
	}
	return fault.New(errors.Join(syscall.EBUSY, heldBy(found.Holders)), text, hint)
}

// ExplainDoubt returns the error for a search for users that could not see everything.
func ExplainDoubt(doubt survey.Doubt) error {
	return fault.New(heldBy(doubt.Suspects), "not every user may have been found: "+doubt.Reason, doubt.Hint)
}

// heldBy is an error that carries a list of holders, for Describe to extract.
type heldBy []survey.Holder

func (heldBy) Error() string { return "held" }
