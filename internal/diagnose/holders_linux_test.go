package diagnose

import (
	"testing"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

func TestOneScanAnswersAllWhoWaitInItsView(t *testing.T) {
	pool, err := worker.Open(worker.DefaultStallTimeout)
	if err != nil {
		t.Fatal(err)
	}
	defer pool.Close()
	here, elsewhere := &subject{namespace: pool.Namespace.ID}, new(subject)
	waiting.subjects[here], waiting.subjects[elsewhere] = true, true
	defer clear(waiting.subjects)
	FindHolders(t.Context(), pool, []mounttree.Mount{{Path: "/not/listed"}})
	if !here.answered || elsewhere.answered {
		t.Errorf("answered here: %v, elsewhere: %v", here.answered, elsewhere.answered)
	}
}
