package main

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

type result string

const (
	clean   result = "clean"
	planned result = "planned" // a dry run that found work, and nothing against it
	remains result = "remains"
	misused result = "usage"
	refused result = "refused"
)

// A report is the result of a run, and what --json prints.
type report struct {
	Result      result         `json:"result"`
	DryRun      bool           `json:"dry_run"`
	Changed     bool           `json:"changed"`
	Targets     []targetReport `json:"targets"`
	Unmounted   int            `json:"unmounted"`
	Deleted     int            `json:"deleted"`
	Detached    []name         `json:"detached"`
	Forced      []name         `json:"forced"`
	LeftOutside []name         `json:"left_outside"`
	Problems    []problem      `json:"problems"`
	Warnings    []string       `json:"warnings"`
	Summary     string         `json:"summary"`

	notes     []string
	unchecked bool // for users
	leaves    bool // something stays that the operator has not asked to keep
}

// A targetReport is the plan for one target.
type targetReport struct {
	Path    name          `json:"path"`
	Action  action        `json:"action"`
	Mounts  []mountReport `json:"mounts"`
	Delete  []name        `json:"delete"`
	Entries int           `json:"entries"`
}

type mountReport struct {
	Path    name   `json:"path"`
	FSType  string `json:"fstype"`
	Network bool   `json:"network"`
}

// A name is a path. JSON cannot hold bytes that are not UTF-8, so a path with any
// is written as a quoted Go string.
type name string

func (n name) MarshalText() ([]byte, error) { //nolint:unparam // encoding.TextMarshaler
	if utf8.ValidString(string(n)) {
		return []byte(n), nil
	}
	return []byte(strconv.Quote(string(n))), nil
}

// newReport makes the lists empty rather than null, which is easier on scripts.
func newReport(dryRun bool) *report {
	return &report{
		Result: clean, DryRun: dryRun, Targets: []targetReport{}, Detached: []name{}, Forced: []name{},
		LeftOutside: []name{}, Problems: []problem{}, Warnings: []string{},
	}
}

func (r *report) addTarget(t *target) {
	plan := t.plan
	entry := targetReport{Path: name(t.Path), Action: t.Action, Mounts: []mountReport{}, Delete: []name{}, Entries: plan.Entries}
	for _, m := range plan.Unmount {
		entry.Mounts = append(entry.Mounts, mountReport{name(m.Path), m.FSType, m.IsNetwork()})
	}
	for _, path := range slices.Sorted(slices.Values(plan.Delete)) {
		entry.Delete = append(entry.Delete, name(path))
	}
	r.Targets = append(r.Targets, entry)
}

func (t targetReport) hasWork() bool { return len(t.Mounts)+t.Entries > 0 }

func (r *report) hasWork() bool { return slices.ContainsFunc(r.Targets, targetReport.hasWork) }

func (r *report) exitCode() int {
	return map[result]int{clean: exitClean, planned: exitClean, remains: exitRemains, misused: exitUsage, refused: exitRefused}[r.Result]
}

// json also escapes the control characters that package json leaves raw.
func (r *report) json() string {
	encoded, _ := json.MarshalIndent(r, "", "  ") // none of its types can fail
	var safe strings.Builder
	for _, c := range string(encoded) {
		if c == '\n' || strconv.IsPrint(c) {
			safe.WriteRune(c)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, c) {
			fmt.Fprintf(&safe, `\u%04x`, unit)
		}
	}
	return safe.String()
}
