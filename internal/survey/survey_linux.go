package survey

// This file has the state of a survey, and the ways in which a survey uses other threads.

import (
	"fmt"
	"sync"
	"time"

	"github.com/teardown/teardown/internal/worker"
)

// A survey is one look at the machine, made on one worker task for all the queries that were waiting.
type survey struct {
	*reader

	// The first stage fills in these fields.
	own    *view   // the caller's view
	init   *view   // PID 1's view, which is own if the two are the same or /proc hides PID 1
	views  []*view // all views, starting with own
	mounts []mount // the mounts of all views, parents before children
	// selfPID is the caller's PID as /proc shows it.
	selfPID int
	// canUsePIDs reports whether the PIDs in /proc may be passed to kcmp and the pidfd system calls. It
	// is false under a seccomp filter, which may kill the process for a call that the filter does not
	// know. It is also false if /proc belongs to an outer PID namespace, whose PIDs are not ours.
	canUsePIDs bool

	// The second stage looks for the users of the picks. picksByPath has those by their mount points.
	picksByID   map[uint64][]*pick
	picksByPath map[string][]*pick
	// findings are told, once, each of the limitations: the reasons why a holder may have been missed.
	findings    []*Finding
	limitations map[string]bool

	network networkTables
	// loops returns the attached loop devices, and reads /sys only the first time.
	loops func() []loop
}

func newSurvey(t *worker.Task) *survey {
	own := &view{table: noTable(), root: "/", namespaceKey: fmt.Sprintf("mnt:[%d]", t.Namespace.ID.Inode), isHostWide: true}
	s := &survey{
		reader:      newReader(t),
		own:         own,
		init:        own,
		views:       []*view{own},
		picksByID:   map[uint64][]*pick{},
		picksByPath: map[string][]*pick{},
		limitations: map[string]bool{},
		network:     networkTables{seen: map[string]bool{}, socketNames: map[string]string{}},
	}
	s.loops = sync.OnceValue(s.listLoops)
	return s
}

// inParallel calls f for each index below n, on several threads, until the survey fails.
func (s *survey) inParallel(n int, f func(p *reader, i int)) {
	s.task.InParallel(n, func(i int) {
		if s.err() == nil {
			f(s.on(s.task), i)
		}
	})
}

// step returns a step for runSteps. The name identifies the read across calls.
func (s *survey) step(name string, read func(*reader)) worker.Step {
	return worker.Step{Name: name, Run: func(t *worker.Task) error {
		p := s.on(t)
		read(p)
		return p.err()
	}}
}

// runSteps runs reads that may block for ever, and returns the indexes of those that are stuck.
func (s *survey) runSteps(steps []worker.Step, patience time.Duration) (stuck []int) {
	stuck, err := s.task.RunSteps(steps, patience)
	if err != nil {
		s.fail(err)
	}
	return stuck
}

// resultsMu guards whatever a step writes, since a step that was stuck may wake at any time. It also guards
// the findings, which a caller reads when its time is up, while the survey may still be running.
var resultsMu sync.Mutex

// withResults calls f with resultsMu held.
func withResults(f func()) {
	resultsMu.Lock()
	defer resultsMu.Unlock()
	f()
}

// record adds a holder to a finding that resultsMu guards.
func (f *Finding) record(h Holder) { withResults(func() { f.addHolder(h) }) }

// snapshot returns a copy of a finding that resultsMu guards, with more limitations.
func (f *Finding) snapshot(limitations ...string) (found Finding) {
	withResults(func() {
		found.Searched = f.Searched
		found.Add(*f)
	})
	found.Limitations = append(found.Limitations, limitations...)
	return found
}
