package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/mount"
)

func (r *reset) onUnmount(e mount.Event) {
	text := string(e.Kind) + " " + quote(e.Mount.Path)
	r.noteWait(e)
	switch e.Kind {
	case mount.Unmounted:
		r.report.Changed = true
		r.report.Unmounted++
		r.screen.progress(text)
	case mount.Detached:
		r.report.Changed = true
		r.report.Detached = append(r.report.Detached, name(e.Mount.Path))
		r.screen.line(text)
	case mount.Forced:
		if r.report.Changed = true; e.Err == nil {
			r.report.Unmounted++
		}
		if !slices.Contains(r.report.Forced, name(e.Mount.Path)) {
			r.report.Forced = append(r.report.Forced, name(e.Mount.Path))
			r.screen.line(text)
		}
	case mount.PropagationCut:
		r.report.Changed = true
		r.screen.progress("cut the propagation of " + quote(e.Mount.Path))
	case mount.CopyLeft:
		r.report.LeftOutside = append(r.report.LeftOutside, name(e.Mount.Path))
		r.screen.progress("spared " + quote(e.Mount.Path) + ", which is outside the reset and stays as it was")
	case mount.Retrying:
		r.screen.status("busy, retrying " + quote(e.Mount.Path))
	}
}

// patience is how long an unmount may take before it is mentioned. The library tells
// of it after a tenth of a second, which a healthy one takes on a busy machine.
const patience = 5 * time.Second

func (r *reset) noteWait(e mount.Event) {
	switch timer := r.waits[e.Mount.Path]; {
	case e.Kind == mount.InFlight && timer == nil:
		r.waits[e.Mount.Path] = time.AfterFunc(patience, func() { r.screen.progress("still waiting for " + quote(e.Mount.Path)) })
	case e.Kind != mount.InFlight && timer != nil:
		timer.Stop()
		delete(r.waits, e.Mount.Path)
	}
}

func (r *reset) endWaits() {
	for _, timer := range r.waits {
		timer.Stop()
	}
	clear(r.waits)
}

func (r *reset) onDelete(t *target) cleanup.Option {
	return cleanup.OnEvent(func(e cleanup.Event) {
		if r.report.Changed = true; e.Kind == cleanup.Unlocked {
			r.screen.progress("unlocked " + quote(e.Path))
			return
		}
		t.deleted++
		if r.report.Deleted++; r.report.Deleted%100 == 1 {
			r.screen.status(fmt.Sprintf("deleted %d: %s", r.report.Deleted, quote(e.Path)))
		}
	})
}

func (r *reset) warn(text string) {
	r.report.Warnings = append(r.report.Warnings, text)
	r.screen.line("warning: " + text)
}
