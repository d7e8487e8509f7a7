//go:build go1.25

package worker

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlyTimeUnderWatchShowsABlock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		task := new(Task)
		task.NoteProgress()
		want := func(after, stalled time.Duration) {
			t.Helper()
			time.Sleep(after)
			if got := task.StalledFor(); got != stalled {
				t.Errorf("after %v: got %v, want %v", after, got, stalled)
			}
		}
		want(0, 0)
		want(time.Second, pollInterval) // the whole process was stopped
		task.NoteProgress()
		for ticks := range BlockedAfter/pollInterval + 1 {
			want(pollInterval, ticks*pollInterval)
		}
		want(time.Hour, time.Hour+BlockedAfter) // by now it is known to be blocked
	})
}
