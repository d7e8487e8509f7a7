package main

import (
	"regexp"
	"testing"
)

// goName is looked for in the output of every run that the tests make.
var goName = regexp.MustCompile(`\b(Detach|Force|Unlock|Keep|KeepDir|KeepRoot|FollowRoot|EmptyMountedRoot|AllowNetwork|RetryBusy|` +
	`IgnoreDependentMounts|StrictIsolation|StallTimeout|IfBlocked|AsFallback|SafeRemoveAll|Teardown|InNamespace|EnsureMayDetachMounts)\b`)

func TestHintsSpeakOfFlagsAndLeavePathsAlone(t *testing.T) {
	for hint, want := range map[string]string{
		`see "/a/Keep \" Force" and "/Detach", or pass Detach`: `see "/a/Keep \" Force" and "/Detach", or pass --detach`,
		"pass KeepDir to delete the rest":                      "give it to --empty to delete the rest",
		"use Teardown to unmount it, or pass Keep":             "run again to unmount it, or pass --keep",
	} {
		if got := inTermsOfFlags(hint); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
