package main

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/mount"
)

const (
	goOn         = "pass --refuse-in-use=false to go on"
	confinedNote = "processes outside this PID namespace cannot be seen; a pod needs hostPID"
	shownUsers   = 20
)

// refuseUsers gives processes that were told to end a moment to do so.
func (r *reset) refuseUsers(ctx context.Context) error {
	for deadline := time.Now().Add(r.retryBusy); ; time.Sleep(100 * time.Millisecond) {
		last := !time.Now().Before(deadline)
		if err := r.findUsers(ctx); err != nil || len(r.inUse) == 0 {
			return err
		} else if last || ctx.Err() != nil {
			inUse := refuse("", "what is to be reset is still in use, or may be", "end its users, as with --before-unmount, or "+goOn)
			return multierr.Combine(append(r.inUse, inUse)...)
		}
	}
}

// findUsers puts what a command may end in r.inUse. It returns the other reasons to refuse.
func (r *reset) findUsers(ctx context.Context) (refused error) {
	if !r.refuseInUse {
		return nil
	}
	r.screen.status("looking for processes that use it")
	targets, opts := r.call(ctx, r.trees)
	users, err := cleanup.Users(ctx, targets, opts...)
	r.inUse = append(blockedRuns(), describeUsers(users)...)
	for _, each := range multierr.Errors(err) {
		doubt := *failure(each)
		if doubt.Path, doubt.Err = "", fmt.Errorf("%w%w", refusal(""), doubt.Err); len(doubt.Holders) > 0 {
			r.inUse = append(r.inUse, &doubt)
		} else {
			doubt.Hint = strings.Join(append(waysOn(&doubt), goOn), ", or ")
			refused = multierr.Append(refused, &doubt)
		}
	}
	return refused
}

// describeUsers puts the processes of a container together, and the host's own first.
func describeUsers(users []mount.Holder) (each []error) {
	var own, contained [][]mount.Holder
	index := map[string]int{}
	for _, u := range users {
		if u.Namespace == "" || u.Command == "kubelet" {
			own = append(own, []mount.Holder{u})
		} else if i, known := index[u.Namespace]; known {
			contained[i] = append(contained[i], u)
		} else {
			index[u.Namespace], contained = len(contained), append(contained, []mount.Holder{u})
		}
	}
	groups := slices.Concat(own, contained)
	for _, group := range groups[:min(len(groups), shownUsers)] {
		each = append(each, describeGroup(group[0], len(group)-1))
	}
	if len(groups) > shownUsers {
		each = append(each, refusal("it is also in use by "+count(len(slices.Concat(groups[shownUsers:]...)), "more process", "more processes")))
	}
	return each
}

var releaseCommands = map[string]string{mount.HowLoopDevice: "losetup -d", mount.HowSwapFile: "swapoff", mount.HowNFSExport: "exportfs -u"}

func describeGroup(first mount.Holder, others int) error {
	if first.PID == 0 {
		device := mount.Holder{How: first.How, Device: first.Device}
		return &mount.Error{Path: first.Path, Err: refusal("in use by the kernel"), Holders: []mount.Holder{device}, Hint: "release it with " + releaseCommands[first.How]}
	}
	text := fmt.Sprintf("in use by PID %d (%s)", first.PID, quote(first.Command))
	if others > 0 {
		text += fmt.Sprint(" and ", others, " more")
	}
	lead := " in "
	for _, owner := range [][2]string{{"container ", first.Container}, {"pod ", first.Pod}, {"", first.Service}} {
		if owner[1] != "" {
			text, lead = text+lead+owner[0]+printable(owner[1]), " of "
		}
	}
	hasOwnMount := first.How == mount.HowMount && first.Device == first.Path
	switch {
	case hasOwnMount:
		first.How = "a mount that only its namespace has"
	case first.How == mount.HowMount:
		first.How = "mounted in its namespace"
	case first.How == mount.HowMapping:
		first.How = "mapped file"
	}
	if text += ": " + first.How; hasOwnMount && first.Pod == "" || first.Command == "kubelet" && first.Namespace != "" {
		text += fmt.Sprintf(". It has a mount namespace of its own: stop it, or work there with --mount-namespace /proc/%d/ns/mnt", first.PID)
	}
	return refuse(first.Path, text, "")
}

var ownName = read("/proc/self/comm")

// blockedRuns finds the earlier runs that have exited but for one thread. An unmount that waits for a
// dead disk has left the mount table already, and the thread that is stuck in it is its only trace.
func blockedRuns() (found []error) {
	isBlocked := func(status string) bool { return strings.Contains(read(status), "\nState:\tD") }
	for _, process := range glob("/proc/[0-9]*") {
		if read(process+"/comm") == ownName && readlink(process+"/ns/mnt") == "" && slices.ContainsFunc(glob(process+"/task/*/status"), isBlocked) {
			found = append(found, refusal("PID "+path.Base(process)+" is an earlier run that is still blocked in the kernel, perhaps unmounting a dead disk"))
		}
	}
	return found
}

// seesAllProcesses knows the initial PID namespace by its fixed number.
func seesAllProcesses() bool { return readlink("/proc/self/ns/pid") == "pid:[4026531836]" }
