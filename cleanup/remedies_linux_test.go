package cleanup_test

import (
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func TestRemediesAreData(t *testing.T) {
	for name, c := range map[string]struct {
		layout         []string
		call           func(context.Context, string, ...cleanup.Option) error
		path, remedies string
	}{
		"a mount inside":      {[]string{"tmpfs /r/v"}, cleanup.SafeRemoveAll, "/r/v", "Teardown Keep"},
		"a mounted root":      {[]string{"tmpfs /r"}, cleanup.SafeRemoveAll, "/r", "Teardown EmptyMountedRoot"},
		"a bind's source":     {[]string{"dir /r/d", "bind /r/d /live"}, cleanup.Teardown, "/r/d", "Keep IgnoreDependentMounts"},
		"a symlink":           {[]string{"dir /d", "link /r /d"}, cleanup.RemoveMountPoint, "/r", "FollowRoot SafeRemoveAll"},
		"files in the target": {[]string{"file /r/f"}, cleanup.RemoveMountPoint, "/r", ""},
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, c.layout...)
				failure := h.WantFailures(t, c.call(t.Context(), "/r"), c.path)[0]
				keepPath := ""
				if slices.Contains(failure.Remedies, "Keep") {
					keepPath = c.path
				}
				if !slices.Equal(failure.Remedies, strings.Fields(c.remedies)) || failure.KeepPath != keepPath {
					t.Errorf("got %q and %q for %v", failure.Remedies, failure.KeepPath, failure)
				}
			})
		})
	}
}

func TestOperatorsErrorKeepsHoldersAndPathsThatLookLikeAdvice(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		const target = "/v, or pass Detach"
		h.Mount(t, "tmpfs", target, "")
		h.Hold(t, target)
		err := cleanup.RemoveMountPoint(t.Context(), target, atOnce)
		want := strings.TrimSuffix(err.Error(), ", or pass Detach")
		if got := mount.ForOperator(err); got.Error() != want || !strings.HasSuffix(want, "; stop what uses it") {
			t.Errorf("got %v from %v", got, err)
		}
	})
}
