package unmount

import (
	"strings"
	"syscall"
	"testing"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/holders"
)

func TestAdviceFollowsTheHolders(t *testing.T) {
	process, swap := holders.Holder{How: "open file", PID: 7}, holders.Holder{How: holders.SwapFile, Device: "/v/$(swap)"}
	for _, c := range []struct {
		found      holders.Finding
		text, hint string
	}{
		{holders.Finding{}, "busy", "stop what uses it, or pass Detach"},
		{holders.Finding{Searched: true}, "busy; no holder was found, as when", "try again, or pass Detach"},
		{holders.Finding{Searched: true, Blind: []string{"a", "b"}}, "busy; no holder was found, but a, and b",
			"look for one as root on the host (fuser -vm, swapon, losetup, exportfs), or pass Detach"},
		{holders.Finding{Searched: true, Blind: []string{"a"}, Holders: []holders.Holder{process, process}}, "busy", "stop what uses it, or pass Detach"},
		{holders.Finding{Searched: true, Holders: []holders.Holder{swap, process}}, "busy", "turn the swap file off with swapoff; stop what uses it"},
	} {
		err := explainBusy(syscall.EBUSY, "busy", c.found, "pass Detach")
		if !strings.HasPrefix(err.Error(), c.text) || strings.Contains(err.Error(), ";") != strings.Contains(c.text, ";") || fault.Hint(err) != c.hint {
			t.Errorf("%+v: got %q and %q", c.found, err, fault.Hint(err))
		}
	}
}
