package mounttest

import (
	"fmt"
	"slices"
	"sync"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// HangServer makes the server of the network or FUSE mount on path stop answering, with a process stuck
// in the mount, until the returned function is called. Unlike [Mounter.Hang], this is a hang that
// [mount.Force] and [mount.Detach] get past, also with [mount.IfBlocked]:
//
//   - A plain unmount of path fails with EBUSY.
//   - An unmount of a mount inside it blocks, which the library reports as [mount.ErrInFlight].
//     It blocks in the lookup of the path, and so does not appear in [Mounter.Calls].
//   - A forced unmount of path ends the hang, and a lazy one removes the mount and those inside it.
//
// Give the code under test a short [mount.StallTimeout], which is how long it waits for the server.
// It is safe to call release more than once. HangServer panics if path has no network or FUSE mount.
func (m *Mounter) HangServer(path string) (release func()) {
	var hung *hang
	m.setUp(func(ns *namespace) {
		n := ns.visibleMountOn(mustCleanAbs(path))
		if n == nil || !n.info.IsNetwork() {
			panic(fmt.Sprintf("mounttest: %q has no network or FUSE mount", path))
		}
		hung = &hang{stuckIn: n}
		ns.hangs = append(ns.hangs, hung)
	})
	return sync.OnceFunc(func() {
		m.setUp(func(ns *namespace) { ns.hangs = slices.DeleteFunc(ns.hangs, func(h *hang) bool { return h == hung }) })
	})
}

// A hang is one call of HangServer. It concerns every mount of the filesystem, but keeps only one busy.
type hang struct{ stuckIn *node }

func (h *hang) concerns(n *node) bool { return h.stuckIn.device() == n.device() }

func (ns *namespace) isHung(n *node) bool {
	return slices.ContainsFunc(ns.hangs, func(h *hang) bool { return h.concerns(n) })
}

func (ns *namespace) hasStuckProcess(n *node) bool {
	return slices.ContainsFunc(ns.hangs, func(h *hang) bool { return h.stuckIn == n })
}

// abortRequests does to the filesystem of n what MNT_FORCE does.
func (ns *namespace) abortRequests(n *node) {
	ns.hangs = slices.DeleteFunc(ns.hangs, func(h *hang) bool { return h.concerns(n) })
}

// isBehindHang reports whether a lookup of n's mount point has to ask a server that hangs.
func (ns *namespace) isBehindHang(n *node) bool {
	for ; len(ns.hangs) > 0 && n.parent != nil; n = n.parent {
		if n.info.Path != n.parent.info.Path && ns.isHung(n.parent) {
			return true
		}
	}
	return false
}

// A waiter is a call that waits for a hung server.
type waiter struct{ isBlocked func() bool }

// blockWhile waits until the mount on path has gone, or isBlocked is false for it. Like a system call, it
// outlasts the context of its caller, so the time without an answer adds up over calls.
func (m *Mounter) blockWhile(path string, isBlocked func(*node) bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.ns.hangs) == 0 {
		return
	}
	n := m.ns.visibleMountOn(path)
	w := &waiter{func() bool { return n != nil && n.inTable && isBlocked(n) }}
	m.waiters = append(m.waiters, w)
	for w.isBlocked() {
		m.changed.Wait()
	}
	m.waiters = slices.DeleteFunc(m.waiters, func(other *waiter) bool { return other == w })
	m.changed.Broadcast()
}

// wake lets the calls go on that a change has unblocked. It waits until they have, or the library could
// still take them for blocked. The caller must hold m.mu.
func (m *Mounter) wake() {
	m.changed.Broadcast()
	for slices.ContainsFunc(m.waiters, func(w *waiter) bool { return !w.isBlocked() }) {
		m.changed.Wait()
	}
}

// awaitLookup stands for the lookup of target's mount point, with which a real unmount begins.
func (m *Mounter) awaitLookup(target mounttree.Mount) { m.blockWhile(target.Path, m.ns.isBehindHang) }

// pingServer takes the place of the statfs by which the library learns whether a server answers.
func (m *Mounter) pingServer(_ *worker.Task, target mounttree.Mount) error {
	m.blockWhile(target.Path, m.ns.isHung)
	return nil
}
