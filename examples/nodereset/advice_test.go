package main

import (
	"regexp"
	"testing"

	"github.com/teardown/teardown/mount"
)

// goName is looked for in the output of every run that the tests make.
var goName = regexp.MustCompile(`\b(Detach|Force|Unlock|Keep|KeepDir|KeepRoot|FollowRoot|EmptyMountedRoot|AllowNetwork|RetryBusy|` +
	`IgnoreDependentMounts|StrictIsolation|StallTimeout|IfBlocked|AsFallback|SafeRemoveAll|Teardown|InNamespace|EnsureMayDetachMounts)\b`)

func TestRemediesBecomeFlagsAndPathsStayAsTheyAre(t *testing.T) {
	for want, failure := range map[string]*mount.Error{
		`see "/a/Keep", or pass --detach`:                   {Hint: `see "/a/Keep"`, Remedies: []string{"Detach"}},
		"give it to --empty to delete the rest":             {Remedies: []string{"KeepDir", "StrictIsolation"}},
		"run again, or pass --keep with this path to go on": {Path: "/a", Remedies: []string{"Teardown", "Keep"}, KeepPath: "/a"},
		`pass --keep with "/pass Detach" to go on`:          {Path: "/a", Remedies: []string{"Keep"}, KeepPath: "/pass Detach"},
		"pass Detach": {Hint: "pass Detach"},
	} {
		if got := advise("delete", failure); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
