package worker

// This file lets concurrent calls share one piece of work, such as a read of the mount table.

import (
	"maps"
	"slices"
	"sync"

	"github.com/teardown/teardown/internal/sys"
)

// Shared answers the queries of concurrent tasks in rounds. One task leads a round, and answers every
// query that is waiting when the round begins. Queries that arrive during a round all wait for the
// next one. So a burst of calls costs two rounds, and no call gets an answer from a round that began
// before the call asked. Each mount namespace and root directory has rounds of its own.
//
// The zero Shared is ready to use.
type Shared[Query any] struct {
	mu     sync.Mutex
	queues map[sys.NamespaceID]*queue[Query]
}

// A queue holds the unanswered queries of one namespace, and the round that is running there.
type queue[Query any] struct {
	waiting map[*Task]Query
	leader  *Task         // the task that runs the current round, or nil
	ended   chan struct{} // closed when the current round ends
}

// Ask returns nil once a round has answered q. If t comes to lead a round, Ask calls answer, which
// must store the result of each query in that query. An error from answer goes to t alone, and the
// other queries wait for another round: the leader's context may have ended while theirs have not.
func (s *Shared[Query]) Ask(t *Task, q Query, answer func([]Query) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	line := s.join(t, q)
	defer s.leave(t, line)
	for {
		if _, unanswered := line.waiting[t]; !unanswered {
			return nil
		}
		if err := t.Ctx.Err(); err != nil {
			return err
		}
		if line.leader == nil {
			return s.lead(t, line, answer)
		}
		leader := line.leader
		ended := line.ended
		if err := s.unlocked(func() error { return t.waitUntil(ended, leader) }); err != nil {
			return err
		}
	}
}

// join adds t's query to the queue of t's namespace, and returns that queue.
func (s *Shared[Query]) join(t *Task, q Query) *queue[Query] {
	if s.queues == nil {
		s.queues = map[sys.NamespaceID]*queue[Query]{}
	}
	if s.queues[t.Namespace.ID] == nil {
		s.queues[t.Namespace.ID] = &queue[Query]{waiting: map[*Task]Query{}}
	}
	line := s.queues[t.Namespace.ID]
	line.waiting[t] = q
	return line
}

// leave withdraws t's query, and drops the queue if no query is left in it.
func (s *Shared[Query]) leave(t *Task, line *queue[Query]) {
	delete(line.waiting, t)
	if len(line.waiting) == 0 && s.queues[t.Namespace.ID] == line {
		delete(s.queues, t.Namespace.ID)
	}
}

// lead runs one round on t.
func (s *Shared[Query]) lead(t *Task, line *queue[Query], answer func([]Query) error) error {
	line.leader = t
	line.ended = make(chan struct{})
	defer func() {
		line.leader = nil
		close(line.ended)
	}()
	round := maps.Clone(line.waiting)
	if err := s.unlocked(func() error { return answer(slices.Collect(maps.Values(round))) }); err != nil {
		return err
	}
	for answered := range round {
		delete(line.waiting, answered)
	}
	return nil
}

// unlocked calls f with s.mu released.
func (s *Shared[Query]) unlocked(f func() error) error {
	s.mu.Unlock()
	defer s.mu.Lock()
	return f()
}
