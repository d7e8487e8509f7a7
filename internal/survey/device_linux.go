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

// FindClaims returns what keeps a block device in use: mounts in any namespace, devices stacked on
// it, loop devices, swap, or processes. device is the name in /sys, such as "sdb", or "" if /sys does
// not list the device. After namingTimeout, FindClaims returns the holders found so far.
func FindClaims(ctx context.Context, pool *worker.Pool, device string) Finding {
	if device == "" {
		return Finding{Limitations: []string{"/sys does not list the device"}}
	}
	q := &deviceQuery{name: device}
	return q.found.snapshot(runWithTimeout(ctx, pool, q.ask)...)
}

// HasLoopOn reports whether a loop device is or may be attached to the block device, to one of its
// partitions, or to a device that is built on those. device is as for FindClaims.
func HasLoopOn(ctx context.Context, pool *worker.Pool, device string) (bool, error) {
	if device == "" {
		return false, nil
	}
	q := &deviceQuery{name: device, loopsOnly: true}
	err := pool.Run(ctx, q.ask)
	return len(q.found.snapshot().Holders) > 0, err
}

func (s *survey) answerDevices(queries []*deviceQuery) error {
	for _, q := range queries {
		if !q.loopsOnly {
			s.findings = append(s.findings, &q.found)
		}
	}
	if len(s.findings) == 0 && len(s.loops()) == 0 {
		return s.err()
	}
	if s.task.Namespace.HasProc() {
		if err := s.readOwnTable(); err != nil {
			return err
		}
		s.listThreads()
		s.noteHiddenProcesses()
		s.readOtherTables(neverEnough)
		s.listMounts()
	}
	loops := s.identifyLoops()
	unexplained := map[*Finding]*stack{}
	for _, q := range queries {
		st := s.stackOn(q.name, loops, (*loop).mayBeOn)
		for _, l := range st.loops {
			q.found.record(l.holder())
		}
		if q.loopsOnly {
			continue
		}
		if s.recordClaims(&q.found, st); len(q.found.snapshot().Holders) == 0 {
			unexplained[&q.found] = st
		}
	}
	// Only now look at the processes, because that has to ask each open file for its device number.
	if len(unexplained) > 0 {
		s.eachReference(s.views, worker.BlockedAfter, func(p *reader, t *thread, r reference) {
			s.recordProcessClaims(p, t, r, unexplained)
		})
	}
	return s.err()
}

// recordClaims records the mounts, the stacked devices and the swap on the stack. Of another namespace's
// mounts it records only the first.
func (s *survey) recordClaims(found *Finding, st *stack) {
	named := map[string]bool{}
	for _, m := range s.mounts {
		if (m.view == s.own || !named[m.view.namespaceKey]) && s.isStoredOn(m, st) {
			named[m.view.namespaceKey] = true
			found.record(s.mountHolder(m))
		}
	}
	for _, node := range st.above {
		found.record(Holder{How: HowStackedDevice, Device: node})
	}
	for _, path := range s.swapFiles() {
		if st.nodes[path] {
			found.record(Holder{How: HowSwapFile, Device: path})
		}
	}
}

// recordProcessClaims records t's process as a holder of each stack that r keeps in use. That finds the
// users of a lazily unmounted filesystem, which is in no mount table. Files are matched by device
// number, so this does not work for btrfs, whose files do not carry the number of the block device.
func (s *survey) recordProcessClaims(p *reader, t *thread, r reference, stacks map[*Finding]*stack) {
	var mounts []mounttree.Mount
	switch {
	case strings.HasPrefix(r.path, "mnt:["):
		// A descriptor keeps a mount namespace, and so its filesystems, alive after its last process.
		if !slices.ContainsFunc(s.views, func(v *view) bool { return v.namespaceKey == r.path }) {
			mounts = p.mountsBehind(r.link)
		}
	case r.device == 0 && r.link != "":
		r.device = p.deviceBehind(r.link)
	}
	for found, st := range stacks {
		switch {
		case slices.ContainsFunc(mounts, st.holds):
			h := p.holder(HowOpenNamespace, t)
			h.Namespace = r.path
			found.record(h)
		case st.nodes[r.path]:
			found.record(p.holder(HowOpenDevice, t))
		case st.numbers[r.device]:
			found.record(p.holder(r.how, t))
		}
	}
}

// mountsBehind returns the table of the mount namespace that a link in /proc leads to, or nil if there
// is no right to enter the namespace.
func (p *reader) mountsBehind(link string) (mounts []mounttree.Mount) {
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

// deviceBehind returns the device number (st_dev) of the file that a link such as "412/fd/3" leads to,
// or 0 if that cannot be determined.
func (p *reader) deviceBehind(link string) uint64 {
	pathFD, err := p.task.Namespace.OpenProc(link, unix.O_PATH)
	if p.failedOutside(err) {
		return 0
	}
	defer pathFD.Close()
	file, err := sys.FileAt(pathFD, "")
	p.failedOutside(err)
	return file.Device
}
