package survey

// This file finds what keeps a block device in use.

import (
	"context"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// A deviceQuery is one call of FindClaims or HasLoopOn.
type deviceQuery struct {
	name      string // the device's name in /sys, such as "sdb"
	loopsOnly bool
	found     Finding // guarded by resultsMu
}

var deviceQueries worker.Shared[*deviceQuery]

func (q *deviceQuery) ask(t *worker.Task) error {
	return deviceQueries.Ask(t, q, newSurvey(t).answerDevices)
}

func (q *deviceQuery) add(h Holder) { withResults(func() { q.found.addHolder(h) }) }

// result returns a copy of what has been found so far.
func (q *deviceQuery) result() (found Finding) {
	withResults(func() { found.Add(q.found) })
	return found
}

// FindClaims returns what keeps a block device in use: mounts in any namespace, devices stacked on
// it, loop devices, swap, or processes. device is the name in /sys, such as "sdb", or "" if /sys does
// not list the device. After namingTimeout, FindClaims returns the holders found so far.
func FindClaims(ctx context.Context, pool *worker.Pool, device string) Finding {
	if device == "" {
		return Finding{Limitations: []string{"/sys does not list the device"}}
	}
	q := &deviceQuery{name: device}
	incomplete := runWithTimeout(ctx, pool, q.ask)
	found := q.result()
	found.Add(incomplete)
	return found
}

// HasLoopOn reports whether a loop device is or may be attached to the block device, to one of its
// partitions, or to a device that is built on those. device is as for FindClaims.
func HasLoopOn(ctx context.Context, pool *worker.Pool, device string) (bool, error) {
	if device == "" {
		return false, nil
	}
	q := &deviceQuery{name: device, loopsOnly: true}
	err := pool.Run(ctx, q.ask)
	return len(q.result().Holders) > 0, err
}

func (s *survey) answerDevices(queries []*deviceQuery) error {
	if len(s.loops()) == 0 && !slices.ContainsFunc(queries, func(q *deviceQuery) bool { return !q.loopsOnly }) {
		return s.proc.result()
	}
	s.own.setTable(kernel.Listing{})
	if s.task.Namespace.HasProc() {
		if _, err := s.readOwnTable(); err != nil {
			return err
		}
		s.listThreads()
		s.noteHiddenProcesses()
		s.readOtherTables(nil)
	}
	loops := s.identifyLoops()
	unexplained := map[*deviceQuery]sys.BlockStack{}
	for _, q := range queries {
		stack, loopsAbove := s.stackOn(q.name, loops, (*loop).mayBeOn)
		for _, name := range loopsAbove {
			q.add(Holder{How: LoopDevice, Device: "/dev/" + name})
		}
		if q.loopsOnly {
			continue
		}
		s.addClaims(q, stack)
		if len(q.result().Holders) == 0 {
			unexplained[q] = stack
		}
	}
	// Only now look at the processes, because that has to ask each open file for its device number.
	if len(unexplained) > 0 {
		s.eachReference(s.views, worker.BlockedAfter, func(proc *procfs, _ *view, t thread, r reference) {
			s.addProcessClaims(proc, t, r, unexplained)
		})
	}
	for _, q := range queries {
		withResults(func() { q.found.Add(*s.users.limitations) })
	}
	return s.proc.result()
}

// addClaims records the mounts, the stacked devices and the swap on the stack. Of another namespace's
// mounts it records only the first.
func (s *survey) addClaims(q *deviceQuery, stack sys.BlockStack) {
	named := map[string]bool{}
	s.eachMount(func(v *view, n *mounttree.Node) {
		if (v == s.own || !named[v.namespaceKey]) && s.isStoredOn(n, stack) {
			named[v.namespaceKey] = true
			q.add(s.mountHolder(v, n))
		}
	})
	for _, node := range stack.Above {
		q.add(Holder{How: StackedDevice, Device: node})
	}
	for _, path := range s.proc.swapFiles() {
		if stack.Nodes[path] {
			q.add(Holder{How: SwapFile, Device: path})
		}
	}
}

// mountHolder returns a Holder for the mount n. For another view than the caller's, it also names a
// process that has the view.
func (s *survey) mountHolder(v *view, n *mounttree.Node) Holder {
	h := Holder{How: MountHolder}
	if v != s.own {
		h = s.proc.holder(MountHolder, v.threads[0].pid)
	}
	h.Namespace = v.namespace
	h.Device = n.Path
	return h
}

// addProcessClaims records t's process as a holder of each stack that r keeps in use. That finds the
// users of a lazily unmounted filesystem, which is in no mount table. Files are matched by device
// number, so this does not work for btrfs, whose files do not carry the number of the block device.
func (s *survey) addProcessClaims(proc *procfs, t thread, r reference, stacks map[*deviceQuery]sys.BlockStack) {
	var mounts []mounttree.Mount
	switch {
	case strings.HasPrefix(r.path, "mnt:["):
		// A descriptor keeps a mount namespace, and so its filesystems, alive after its last process.
		if !slices.ContainsFunc(s.views, func(v *view) bool { return v.namespaceKey == r.path }) {
			mounts = proc.mountsBehind(r.link)
		}
	case r.device == 0 && r.link != "":
		r.device = proc.deviceOf(r.link)
	}
	for q, stack := range stacks {
		switch {
		case slices.ContainsFunc(mounts, func(m mounttree.Mount) bool { return stack.Holds(&m) }):
			h := proc.holder("open namespace", t.pid)
			h.Namespace = r.path
			q.add(h)
		case stack.Nodes[r.path]:
			q.add(proc.holder(OpenDevice, t.pid))
		case stack.Numbers[r.device]:
			q.add(proc.holder(r.how, t.pid))
		}
	}
}

// mountsBehind returns the table of the mount namespace that a link in /proc leads to, or nil if there
// is no right to enter the namespace.
func (p *procfs) mountsBehind(link string) (mounts []mounttree.Mount) {
	// The descriptor's number may have been reused, for a file that a plain open would disturb.
	fd, err := p.task.Namespace.OpenProc(link, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY)
	if p.failedOutside(err) {
		return nil
	}
	defer fd.Close()
	p.failedOutside(sys.InMountNamespace(fd, func() (err error) {
		mounts, err = kernel.Table(p.task, nil)
		return err
	}))
	return mounts
}

// deviceOf returns the device number (st_dev) of the file that a link such as "412/fd/3" leads to,
// or 0 if that cannot be determined.
func (p *procfs) deviceOf(link string) uint64 {
	pathFD, err := p.task.Namespace.OpenProc(link, unix.O_PATH)
	if p.failedOutside(err) {
		return 0
	}
	defer pathFD.Close()
	file, err := sys.FileAt(pathFD, "")
	p.failedOutside(err)
	return file.Device
}
