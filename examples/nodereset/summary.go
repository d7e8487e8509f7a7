package main

import (
	"fmt"
	"strings"

	"github.com/teardown/teardown/mount"
)

// conclude writes the summary.
func (r *report) conclude() {
	if r.Result == clean && r.DryRun && r.hasWork() {
		r.Result = planned
	}
	lines := []string{r.headline()}
	for _, p := range r.Problems {
		lines = append(lines, p.lines()...)
	}
	for _, point := range r.Detached {
		lines = append(lines, "  "+quote(string(point))+" was detached, and may still be in use")
	}
	for _, point := range r.Forced {
		lines = append(lines, "  "+quote(string(point))+" was forced, and may have lost writes")
	}
	for _, warning := range r.Warnings {
		lines = append(lines, "  warning: "+warning)
	}
	for _, note := range r.notes {
		lines = append(lines, "  note: "+note)
	}
	r.Summary = strings.Join(lines, "\n")
}

func (r *report) headline() string {
	done := fmt.Sprintf("Unmounted %s and deleted %s.", count(r.Unmounted+len(r.Detached), "mount", "mounts"), count(r.Deleted, "entry", "entries"))
	if !r.Changed {
		done = "Nothing was changed."
	}
	switch {
	case r.Result == planned:
		return "Dry run. " + done
	case r.Result == clean && r.unchecked:
		return "The node's files are gone, but it may still be in use. " + done
	case r.Result == clean && r.leaves:
		return "The node is clean, except for what stays. " + done
	case r.Result == clean && !r.Changed:
		return "The node is clean already."
	case r.Result == clean:
		return "The node is clean. " + done
	case r.DryRun:
		return "The reset would fail. " + done
	}
	return "The node is not reset. " + done
}

func (p problem) line() string {
	if p.Path == "" {
		return p.Step + ": " + p.Error
	}
	return quote(string(p.Path)) + ": " + p.Error
}

func (p problem) lines() []string {
	lines := []string{"  " + p.line()}
	for _, h := range p.Holders {
		lines = append(lines, "    held by "+mount.Holder(h).String())
	}
	if p.Advice != "" {
		lines = append(lines, "    try: "+p.Advice)
	}
	return lines
}
