package mounttest

import "sync"

// Busy makes the next n unmounts of path fail with EBUSY, or all of them if n is negative, and
// returns m. Calling Busy again for the same path replaces the count, so a count of 0 ends
// the failures. The error names no holders: for those, use [Mounter.Hold].
//
// As with a real mount that is in use, a lazy unmount (MNT_DETACH) still succeeds, and a plain
// unmount of another mount fails too if it would propagate to the busy mount.
//
// [mount.UnmountTree] retries a busy mount for 2 seconds by default. Pass [mount.RetryBusy] with 0
// to get the error at once.
func (m *Mounter) Busy(path string, n int) *Mounter {
	return m.setUp(func(ns *namespace) {
		if ns.busy == nil {
			ns.busy = map[string]int{}
		}
		ns.busy[mustCleanAbs(path)] = n
	})
}

// Fail makes every unmount of path, even a lazy or forced one, return err and leave the mount in
// place. It returns m. The error is typically an errno such as [syscall.EPERM]. Calling Fail with a
// nil err lets unmounts of path work again.
func (m *Mounter) Fail(path string, err error) *Mounter {
	return m.setUp(func(*namespace) { m.faultsFor(path).failure = err })
}

// Hang makes every unmount of path block until the returned function is called. Like a system call
// on a mount whose server is dead, a blocked unmount does not return when its context ends. Give
// the code under test [mount.StallTimeout] or a context with a deadline, so that it stops waiting.
// Forced and lazy unmounts block too: for a hang that they end, use [Mounter.HangServer].
//
// Calling release lets the blocked unmounts finish. It is safe to call release more than once.
func (m *Mounter) Hang(path string) (release func()) {
	released := make(chan struct{})
	m.setUp(func(*namespace) {
		injected := m.faultsFor(path)
		injected.hangs = append(injected.hangs, released)
	})
	return sync.OnceFunc(func() { close(released) })
}

// BeforeUnmount arranges for f to be called once, at the start of the next unmount of path, and
// returns m. The function f may call methods of m, for instance to add a mount in the middle of a
// teardown.
func (m *Mounter) BeforeUnmount(path string, f func()) *Mounter {
	return m.setUp(func(*namespace) {
		injected := m.faultsFor(path)
		injected.hooks = append(injected.hooks, f)
	})
}

// A faults value holds what a test has asked to happen when one path is unmounted.
type faults struct {
	hooks   []func()        // the functions given to BeforeUnmount that have not been called yet
	hangs   []chan struct{} // one channel for each call of Hang, which its release function closes
	failure error           // the error given to Fail, or nil
}

// faultsFor returns the faults for path, creating an empty record if there is none. The caller must
// hold m.mu.
func (m *Mounter) faultsFor(path string) *faults {
	path = mustCleanAbs(path)
	if m.faults == nil {
		m.faults = map[string]*faults{}
	}
	if m.faults[path] == nil {
		m.faults[path] = &faults{}
	}
	return m.faults[path]
}

// injectFaults applies the faults for one unmount of path. It calls the BeforeUnmount functions,
// waits until every Hang has been released, and returns the error given to Fail, if any. It does
// not hold m.mu while it calls the functions or waits, so that the Mounter stays usable in the
// meantime.
func (m *Mounter) injectFaults(path string) error {
	m.mu.Lock()
	var due faults
	if injected := m.faults[path]; injected != nil {
		due = *injected
		injected.hooks = nil
	}
	m.mu.Unlock()
	for _, hook := range due.hooks {
		hook()
	}
	for _, released := range due.hangs {
		<-released
	}
	return due.failure
}
