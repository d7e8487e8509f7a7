package adversary_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// An act is one thing that the adversary does. It adds what it makes foreign to the history.
type act struct {
	name string
	do   func(hi *history)
	// windows are those in which this act may cost something.
	windows []*window
	// harmless is set if the call has to succeed all the same.
	harmless bool
	// interrupts is set if the call may fail, but only with the cause that the act gave it.
	interrupts bool
}

var acts = []act{
	{name: "unmount the mount at hand", do: func(hi *history) { hi.unmountAtHand() }, harmless: true},
	{name: "replace it, with the same ID", do: replaceAtHand, windows: []*window{reusedID, forcedUnmount}},
	{name: "cover it", do: func(hi *history) { hi.mountVolume(hi.atHand()) }, windows: []*window{lazyUnmount}},
	{name: "mount in it", do: mountInAtHand, windows: []*window{lazyUnmount}},
	{name: "unmount it and mark what is beneath", do: markBeneath, windows: []*window{expiryMark}},
	{name: "mount a volume on the root", do: func(hi *history) { hi.mountVolume(root) }, windows: []*window{start}},
	{name: "mount a volume on a directory in it", do: func(hi *history) { hi.mountVolume(root + "/d") }},
	{name: "mount a volume over its parent", do: coverParent, windows: []*window{start}},
	{name: "mount in the source of a bind", do: func(hi *history) { hi.mountForHost(source + "/new") }},
	{name: "bind the tree elsewhere", do: bindElsewhere, windows: []*window{newMount}},
	{name: "bind a directory of it elsewhere", do: bindDirectory, windows: []*window{newMount}},
	{name: "swap a directory for a symlink", do: swapForSymlink, windows: []*window{movedOut}},
	{name: "move a directory out", do: moveOut, windows: []*window{movedOut}},
	{name: "swap the root for another directory", do: func(hi *history) { hi.swapIn(root) }, windows: []*window{start}},
	{name: "swap its parent for another directory", do: func(hi *history) { hi.swapIn(parent) }, windows: []*window{start}},
	{name: "point the kept link elsewhere", do: retarget, windows: []*window{keptLink}},
	{name: "run the library on the same tree", do: runLibrary, harmless: true},
	{name: "cancel the context", do: cancel, interrupts: true, windows: []*window{lateCancel}},
	failWith(unix.EMFILE), failWith(unix.ENOMEM), failWith(unix.EIO),
}

// atHand returns the path of the next mount to go, or "".
func (hi *history) atHand() string {
	table := h.Table(hi.t)
	for _, dir := range []string{root, disk} {
		for _, m := range slices.Backward(table) {
			hasChild := slices.ContainsFunc(table, func(child *mountinfo.Info) bool { return child.Parent == m.ID })
			if within(m.Mountpoint, dir) && !hasChild && m.Root != keptData && (m.Mountpoint != root || !hi.keepsRoot) {
				return m.Mountpoint
			}
		}
	}
	return ""
}

func (hi *history) unmountAtHand() string {
	path := hi.atHand()
	if path == "" || unix.Unmount(path, unix.MNT_DETACH) != nil {
		hi.idle = true
	}
	hi.forgetWhatHasGone()
	return path
}

// mountVolume mounts one that mount.Keep spares, if there is a directory to mount it on.
func (hi *history) mountVolume(path string) {
	if hi.idle = unix.Mount(vault+keptData, path, "", unix.MS_BIND, "") != nil; hi.idle {
		return
	}
	if hi.keepsMounts || hi.unmountsNothing || hi.keepsRoot && path == root {
		hi.mounts[int(h.MountID(path))] = path
	}
}

func replaceAtHand(hi *history) {
	path := hi.atHand()
	if hi.idle = true; path != "" {
		hi.replaced = path
		hi.missed = !h.Replace(hi.t, path, func() {
			hi.forgetWhatHasGone()
			hi.mountVolume(path)
		}) && !hi.idle
	}
}

func mountInAtHand(hi *history) {
	if path := hi.atHand(); path != "" {
		hi.mountVolume(path + "/dir")
	} else {
		hi.idle = true
	}
}

// markBeneath does what two other teardowns can: one takes the mount, and the other's first
// MNT_EXPIRE call comes too late for that.
func markBeneath(hi *history) {
	path := hi.unmountAtHand()
	hi.idle = hi.idle || unix.Unmount(path, unix.MNT_EXPIRE) != unix.EAGAIN //nolint:errorlint // a bare errno
	hi.forgetWhatHasGone()
}

func (hi *history) mountForHost(path string) {
	h.Build(hi.t, "bind "+vault+"/b "+path)
	hi.mounts[int(h.MountID(path))] = path
}

// newcomer makes a directory that has a root of its own, with a file and a volume in it.
func (hi *history) newcomer() string {
	const other = arena + "/other"
	h.Build(hi.t, "file "+other+"/r/precious")
	hi.mountForHost(other + "/r/d/v")
	return other
}

func coverParent(hi *history) {
	other := hi.newcomer()
	h.Build(hi.t, "rbind "+other+" "+parent)
	hi.mounts[int(h.MountID(root+"/d/v"))] = root + "/d/v"
	hi.files = append(hi.files, other+"/r/precious")
}

func (hi *history) swapIn(path string) {
	other := hi.newcomer() + path[len(parent):]
	if hi.idle = exchange(path, other) != nil; !hi.idle {
		hi.files = append(hi.files, root+"/precious")
	}
	hi.kept = nil // they are elsewhere now, and it is no matter of ours where
}

func exchange(a, b string) error {
	return unix.Renameat2(unix.AT_FDCWD, a, unix.AT_FDCWD, b, unix.RENAME_EXCHANGE)
}

func bindElsewhere(hi *history) {
	const elsewhere = arena + "/elsewhere"
	h.Mkdir(hi.t, elsewhere)
	hi.idle = unix.Mount(root+"/d/v", elsewhere, "", unix.MS_BIND|unix.MS_REC, "") != nil
	hi.addMountsIn(elsewhere)
}

func bindDirectory(hi *history) {
	const live = arena + "/live"
	h.Mkdir(hi.t, live)
	if hi.idle = unix.Mount(root+"/d/e", live, "", unix.MS_BIND, "") != nil; hi.idle {
		return
	}
	hi.addMountsIn(live)
	// IgnoreDependentMounts asks to delete a bind's files. The bind itself must still stay.
	if _, err := os.Lstat(live + "/junk"); err == nil && !hi.ignoresDependents {
		hi.files = append(hi.files, live+"/junk")
	}
}

const outside = arena + "/outside"

// directory returns the root's d by a path that rename accepts.
func (hi *history) directory() string {
	if _, err := os.Lstat(disk); err == nil {
		return disk + "/d"
	}
	return root + "/d"
}

func swapForSymlink(hi *history) {
	h.Build(hi.t, "link "+outside+" "+vault)
	hi.moved(exchange(hi.directory(), outside))
}

func moveOut(hi *history) { hi.moved(os.Rename(hi.directory(), outside)) }

func (hi *history) moved(err error) {
	if hi.idle = err != nil; hi.idle {
		return
	}
	hi.addMountsIn(outside)
	h.Must(hi.t, filepath.WalkDir(outside, func(path string, _ fs.DirEntry, err error) error {
		if path == outside+"/v" {
			return fs.SkipDir
		}
		hi.files = append(hi.files, path)
		return err
	}))
}

func retarget(hi *history) {
	h.Build(hi.t, "link "+arena+"/next v4")
	_, err := os.Stat(root + "/v4/precious")
	if hi.idle = err != nil || os.Rename(arena+"/next", root+"/current") != nil; !hi.idle {
		hi.files, hi.kept = append(hi.files, root+"/current/precious"), nil
	}
}

func runLibrary(hi *history) {
	// No retries: what the held victim has open stays busy.
	if hi.call(hi.t.Context(), 0) == nil && !hi.isDone() {
		hi.faults = append(hi.faults, "the other process's nil is not true")
	}
}

func cancel(hi *history) {
	if hi.idle = hi.dropIn; !hi.idle {
		hi.tracer.cancel()
		hi.cancelled = true
	}
}

func failWith(errno unix.Errno) act {
	return act{name: "fail it with " + unix.ErrnoName(errno), interrupts: true, do: func(hi *history) {
		hi.tracer.fail(hi.held, errno)
		hi.errno = errno
	}}
}
