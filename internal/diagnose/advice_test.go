package diagnose

import (
	"strings"
	"syscall"
	"testing"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/survey"
)

func TestAdviceFollowsTheHolders(t *testing.T) {
	process, swap := survey.Holder{How: "open file", PID: 7}, survey.Holder{How: survey.HowSwapFile, Device: "/v/$(swap)"}
	for _, c := range []struct {
		found      survey.Finding
		text, hint string
	}{
		{survey.Finding{}, "busy", "stop what uses it, or pass Detach"},
		{survey.Finding{Searched: true}, "busy; no holder was found, as when", "try again, or pass Detach"},
		{survey.Finding{Searched: true, Limitations: []string{"a", "b"}}, "busy; no holder was found, but a, and b",
			"look for one as root on the host (fuser -vm, swapon, losetup, exportfs), or pass Detach"},
		{survey.Finding{Searched: true, Limitations: []string{"a"}, Holders: []survey.Holder{process, process}}, "busy", "stop what uses it, or pass Detach"},
		{survey.Finding{Searched: true, Holders: []survey.Holder{swap, process}}, "busy", "turn the swap file off with swapoff; stop what uses it"},
	} {
		err := ExplainBusy(fault.New(syscall.EBUSY, "busy", ""), c.found, "pass Detach")
		if !strings.HasPrefix(err.Error(), c.text) || strings.Contains(err.Error(), ";") != strings.Contains(c.text, ";") || fault.AdviceFor(err).Hint() != c.hint {
			t.Errorf("%+v: got %q and %q", c.found, err, fault.AdviceFor(err).Hint())
		}
	}
}
