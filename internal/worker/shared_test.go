package worker

import (
	"context"
	"errors"
	"sync"
	"testing"
)

// A sharing is a Shared whose queries are numbers, and whose rounds end when the test says so.
type sharing struct {
	t      *testing.T
	shared Shared[int]
	rounds chan []int // receives the queries of each round as it begins
	end    chan struct{}
}

func newSharing(t *testing.T) *sharing {
	return &sharing{t: t, rounds: make(chan []int), end: make(chan struct{})}
}

// ask asks as a call of its own, and returns once the query is waiting.
func (s *sharing) ask(ctx context.Context, query int) (result func() error) {
	pool, err := Open(DefaultStallTimeout)
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(pool.Close)
	task := pool.Start(ctx, func(t *Task) error {
		return s.shared.Ask(t, query, func(queries []int) error {
			s.rounds <- queries
			<-s.end
			return t.Ctx.Err()
		})
	})
	for waits := false; !waits; {
		s.shared.mu.Lock()
		if line := s.shared.queues[pool.Namespace.ID]; line != nil {
			_, waits = line.waiting[task]
		}
		s.shared.mu.Unlock()
	}
	return sync.OnceValue(func() error {
		<-task.ended
		return task.Result()
	})
}

func TestLateQueriesShareTheNextRound(t *testing.T) {
	s := newSharing(t)
	results := []func() error{s.ask(t.Context(), 0)}
	<-s.rounds
	for query := range 10 {
		results = append(results, s.ask(t.Context(), 1+query))
	}
	s.end <- struct{}{}
	if second := <-s.rounds; len(second) != 10 {
		t.Errorf("the second round has %v, want the ten that came during the first", second)
	}
	s.end <- struct{}{}
	for _, result := range results {
		if err := result(); err != nil {
			t.Error(err)
		}
	}
}

func TestLeaderThatIsCancelledAnswersNobody(t *testing.T) {
	s := newSharing(t)
	first := s.ask(t.Context(), 0)
	<-s.rounds
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	cancelled := []func() error{s.ask(ctx, 1), s.ask(ctx, 2)}
	s.end <- struct{}{}
	<-s.rounds // led by one of those two
	patient := s.ask(t.Context(), 3)
	cancel()
	s.end <- struct{}{}
	for _, result := range cancelled {
		if err := result(); !errors.Is(err, context.Canceled) {
			t.Errorf("got %v from a round that failed", err)
		}
	}
	<-s.rounds
	s.end <- struct{}{}
	if err := errors.Join(first(), patient()); err != nil {
		t.Error(err)
	}
}
