package mount_test

import (
	"testing"

	"github.com/teardown/teardown/mount"
)

func TestWhenPrintsAsItIsWrittenInCode(t *testing.T) {
	for when, want := range map[mount.When]string{
		mount.Never:      "Never",
		mount.AsFallback: "AsFallback",
		mount.FromStart:  "FromStart",
		mount.IfBlocked:  "IfBlocked",
		-1:               "When(-1)",
		7:                "When(7)",
	} {
		if got := when.String(); got != want {
			t.Errorf("When(%d) prints as %q, want %q", when, got, want)
		}
	}
}
