package adversary_test

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// A history is all that truly happened in one interleaving.
type history struct {
	scenario
	t      *testing.T
	tracer *tracer
	kernel string

	// What is foreign. The mounts are by ID, with a path for messages.
	files          []string
	mounts         map[int]string
	containersFile *os.File

	steps []step // before the act
	held  step
	late  []step // destructive ones, after the context or the call had ended

	idle      bool // the act found nothing to act on
	missed    bool // another process on the machine got the ID that the act was after
	replaced  string
	hadCover  bool
	cancelled bool
	errno     unix.Errno
	wasDone   bool // before the act
	window    *window

	losses []string // which a window can excuse
	faults []string // which nothing can
}

func within(path, dir string) bool { return path == dir || strings.HasPrefix(path, dir+"/") }

// build makes the layout, and returns a function that takes it away.
func (hi *history) build() (remove func()) {
	h.Build(hi.t, "tmpfs "+vault, "private "+vault, "tmpfs "+arena)
	for _, volume := range []string{vault + "/a", vault + "/b", vault + keptData, source} {
		hi.files = append(hi.files, volume+"/precious", volume+"/dir/precious")
	}
	for _, file := range hi.files {
		h.Write(hi.t, file)
	}
	h.Build(hi.t, hi.lines...)
	if hi.share != "" {
		h.DeadFUSE(hi.t, "share", hi.share)
	}
	hi.mounts = map[int]string{}
	for _, m := range h.Table(hi.t) {
		if !within(m.Mountpoint, root) && !within(m.Mountpoint, disk) || m.Root == keptData || hi.keepsRoot && m.Mountpoint == root {
			hi.mounts[m.ID] = m.Mountpoint
		}
	}
	var busy *os.File
	if hi.layout.held != "" {
		busy, _ = os.Open(hi.layout.held)
	}
	stopContainer := func() {}
	if hi.volume != "" {
		_, stopContainer = h.Container(hi.t, vault+"/rootfs", "", hi.volume+":/data")
		hi.containersFile = hi.openContainersFile()
	}
	return func() {
		busy.Close()
		hi.containersFile.Close()
		stopContainer()
		for _, dir := range []string{arena, vault} {
			h.Must(hi.t, unix.Unmount(dir, unix.MNT_DETACH))
		}
	}
}

// openContainersFile opens the file that the container needs, through a mount of its own, so that the file
// can be followed wherever the adversary moves it and keeps no mount of the layout busy.
func (hi *history) openContainersFile() *os.File {
	fd, err := unix.OpenTree(unix.AT_FDCWD, hi.volume+"/junk", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	h.Must(hi.t, err)
	return os.NewFile(uintptr(fd), "junk")
}

func (hi *history) addMountsIn(dir string) {
	for _, m := range h.Table(hi.t) {
		if within(m.Mountpoint, dir) {
			hi.mounts[m.ID] = m.Mountpoint
		}
	}
}

// gone returns the foreign mounts that are no longer there.
func (hi *history) gone() map[int]string {
	gone := maps.Clone(hi.mounts)
	for _, m := range h.Table(hi.t) {
		delete(gone, m.ID)
	}
	return gone
}

// forgetWhatHasGone is for what the adversary's own unmount has taken.
func (hi *history) forgetWhatHasGone() {
	for id := range hi.gone() {
		delete(hi.mounts, id)
	}
}

// run makes the call, and lets the adversary act before its nth step.
func (hi *history) run(name string, a act, nth int) {
	defer hi.build()()
	o := order{Scenario: name}
	if (a.harmless || a.interrupts || nth == 0) && hi.layout.held == "" {
		o.Retry = 20 * time.Second // elsewhere a mount that stays busy is to cost no time
	}
	r, late := hi.tracer.call(o, func(s step) {
		switch {
		case hi.held.name != "":
			if hi.cancelled && s.destroys() {
				hi.late = append(hi.late, s)
			}
		case len(hi.steps)+1 == nth:
			hi.held = s
			hi.act(a)
		default:
			hi.steps = append(hi.steps, s)
		}
	})
	if hi.late = append(hi.late, late...); len(hi.late) > 0 {
		hi.faults = append(hi.faults, fmt.Sprint("began ", hi.late, " after the context or the call had ended"))
	}
	hi.findLosses()
	hi.judge(r, a.harmless || nth == 0)
}

func (hi *history) act(a act) {
	hi.wasDone = hi.isDone()
	hi.hadCover = len(h.Mounts(hi.t, root+"/d/v/pts")) > 1
	a.do(hi)
	if hi.cancelled && hi.held.destroys() {
		hi.losses = append(hi.losses, "made the call that it was about to")
	}
	if i := slices.IndexFunc(a.windows, func(w *window) bool { return w.isOpen(hi) }); i >= 0 {
		hi.window = a.windows[i]
	}
}

func (hi *history) findLosses() {
	for _, path := range hi.gone() {
		hi.losses = append(hi.losses, "lost the mount at "+path)
	}
	for _, file := range slices.Concat(hi.files, hi.kept) {
		if _, err := os.Lstat(file); err != nil && !hi.isHidden(file) {
			hi.losses = append(hi.losses, "lost "+file)
		}
	}
	if hi.containersFile != nil {
		var st unix.Stat_t
		if h.Must(hi.t, unix.Fstat(int(hi.containersFile.Fd()), &st)); st.Nlink == 0 {
			hi.faults = append(hi.faults, "deleted the file of a running container")
		}
	}
	for _, m := range h.Table(hi.t) {
		if (m.Mountpoint == arena || within(m.Mountpoint, source)) && hi.mounts[m.ID] != "" && !strings.Contains(m.Optional, "shared:") {
			hi.faults = append(hi.faults, "cut the host's propagation at "+m.Mountpoint)
		}
	}
}

// isHidden takes the mounts off the root and its parent, and looks for a file beneath them.
func (hi *history) isHidden(file string) bool {
	if !within(file, root) {
		return false
	}
	view, err := unix.OpenTree(unix.AT_FDCWD, arena, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	h.Must(hi.t, err)
	defer unix.Close(view)
	return unix.Faccessat(view, "."+file[len(arena):], unix.F_OK, 0) == nil
}

func (hi *history) judge(r result, mustSucceed bool) {
	fault := ""
	switch {
	case r.Leaked != "":
		fault = "leaked " + r.Leaked
	case r.Error == "":
		if !hi.wasDone && !hi.isDone() {
			fault = "nil is not true"
		}
	case hi.ownMounter && strings.HasPrefix(r.Error, "remove /") && !mustSucceed:
		// The path was no mount point, or could not be looked up, and so was handed to mount-utils.
	case r.Malformed:
		fault = "the error breaks the rules for errors"
	case hi.isRefused && r.Boundary:
	case mustSucceed:
		fault = "it failed for no cause"
	case hi.cancelled && !r.Cancelled, hi.errno != 0 && !slices.Contains(r.Errnos, hi.errno):
		fault = "the error does not name its cause"
	}
	if fault != "" {
		hi.faults = append(hi.faults, fault+": "+r.Error)
	}
}

// isDone reports whether there is nothing left at the root's path that the call has to take.
func (hi *history) isDone() bool {
	if hi.entry == nil {
		return hi.isUnmounted()
	}
	entries, err := os.ReadDir(root)
	if os.IsNotExist(err) {
		return true
	}
	return (hi.keepsRoot || len(hi.stays) > 0) && !slices.ContainsFunc(entries, func(e os.DirEntry) bool { return !slices.Contains(hi.stays, e.Name()) })
}

func (hi *history) isUnmounted() bool {
	table := h.Table(hi.t)
	byID := map[int]*mountinfo.Info{}
	for _, m := range table {
		byID[m.ID] = m
	}
	holds := func(outer, inner *mountinfo.Info) bool {
		for inner != nil && inner != outer {
			inner = byID[inner.Parent]
		}
		return inner != nil
	}
	stays := func(m *mountinfo.Info) bool {
		return m.Mountpoint == parent || hi.keepsRoot && m.Mountpoint == root ||
			hi.keepsMounts && slices.ContainsFunc(table, func(kept *mountinfo.Info) bool { return kept.Root == keptData && holds(m, kept) })
	}
	return !slices.ContainsFunc(table, func(m *mountinfo.Info) bool {
		hidden := slices.ContainsFunc(table, func(cover *mountinfo.Info) bool {
			return within(cover.Mountpoint, parent) && within(m.Mountpoint, cover.Mountpoint) && !holds(cover, m) && stays(cover)
		})
		return within(m.Mountpoint, root) && !stays(m) && !hidden
	})
}
