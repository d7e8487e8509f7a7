package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"
)

const (
	scanLimit = 30 * time.Second
	// lastScanLimit is what a scan gets once the run is out of time or interrupted.
	lastScanLimit = 500 * time.Millisecond
)

var errInUse = errors.New("processes still use what is to be reset, or cannot be ruled out")

// users is the outcome of one scan.
type users struct {
	found []user
	blind error // why there may be more
	// confined is no reason to refuse: a node that is itself a container has all its processes in sight.
	confined bool
}

func (u users) mayRemain() bool { return len(u.found) > 0 || u.blind != nil }

func (r *reset) wouldRefuse() bool { return r.refuseInUse && r.report.users.mayRemain() }

// refuseUsers gives processes that were told to end a moment to do so.
func (r *reset) refuseUsers(ctx context.Context) error {
	for deadline := time.Now().Add(r.retryBusy); r.refuseInUse; time.Sleep(100 * time.Millisecond) {
		last := !time.Now().Before(deadline)
		if r.scanForUsers(ctx); !r.report.users.mayRemain() {
			break
		} else if last || ctx.Err() != nil {
			return errInUse
		}
	}
	return nil
}

// scanForUsers leaves a scan behind that takes too long, so the two share nothing but channels.
func (r *reset) scanForUsers(ctx context.Context) {
	r.screen.status("looking for processes that use it")
	limited, cancel := context.WithTimeout(context.WithoutCancel(ctx), scanLimit)
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(lastScanLimit, cancel) })()

	ours, targets := "/proc/self", slices.Clone(r.targets)
	if r.namespace != "" {
		ours = thisThread()
	}
	past := history{map[[2]place]bool{}, map[bindID]string{}}
	maps.Copy(past.originals, r.history.originals)
	maps.Copy(past.bound, r.history.bound)
	found, done := make(chan user), make(chan error, 1)
	go func() {
		done <- findUsers(limited, ours, targets, past, func(u user) {
			select {
			case found <- u:
			case <-limited.Done():
			}
		})
	}()

	now := users{confined: !seesAllProcesses()}
	for scanning := true; scanning; {
		select {
		case u := <-found:
			now.found = append(now.found, u)
		case now.blind = <-done:
			r.history, scanning = past, false
		case <-limited.Done():
			scanning = false
		}
	}
	if limited.Err() != nil {
		now.blind = errors.New("the time ran out")
	}
	now.found = append(now.found, r.report.outOfSight(now, limited.Err() != nil)...)
	slices.SortFunc(now.found, func(a, b user) int { return cmp.Compare(a.pid, b.pid) })
	r.report.users = now
}

// outOfSight returns the earlier users that still live, and that the latest scan could not
// have found: it was cut short, or their mount was detached and is in no table any more.
func (r *report) outOfSight(latest users, cutShort bool) []user {
	return slices.DeleteFunc(slices.Clone(r.users.found), func(u user) bool {
		ended := readlink(liveThread(fmt.Sprint("/proc/", u.pid))+"/ns/mnt") == ""
		listed := slices.ContainsFunc(latest.found, func(again user) bool { return again.pid == u.pid })
		detached := slices.ContainsFunc(r.Detached, func(point name) bool { return within(u.name, string(point)) })
		return ended || listed || !cutShort && !detached
	})
}
