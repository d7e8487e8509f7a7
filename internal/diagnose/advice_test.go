package diagnose

import (
	"strings"
	"syscall"
	"testing"

	"github.com/teardown/teardown/internal/fault"
)

func TestAdviceFollowsTheHolders(t *testing.T) {
	process, swap := Holder{How: "open file", PID: 7}, Holder{How: swapFile, Device: "/v/$(swap)"}
	for _, c := range []struct {
		found      Finding
		text, hint string
	}{
		{Finding{}, "busy", "stop what uses it, or pass Detach"},
		{Finding{Searched: true}, "busy; no holder was found, as when", "try again, or pass Detach"},
		{Finding{Searched: true, Limitations: []string{"a", "b"}}, "busy; no holder was found, but a, and b",
			"look for one as root on the host (fuser -vm, swapon, losetup, exportfs), or pass Detach"},
		{Finding{Searched: true, Limitations: []string{"a"}, Holders: []Holder{process, process}}, "busy", "stop what uses it, or pass Detach"},
		{Finding{Searched: true, Holders: []Holder{swap, process}}, "busy", "turn the swap file off with swapoff; stop what uses it"},
	} {
		err := ExplainBusy(fault.New(syscall.EBUSY, "busy", ""), c.found, "pass Detach")
		if !strings.HasPrefix(err.Error(), c.text) || strings.Contains(err.Error(), ";") != strings.Contains(c.text, ";") || fault.Hint(err) != c.hint {
			t.Errorf("%+v: got %q and %q", c.found, err, fault.Hint(err))
		}
	}
}
