package cleanup_test

import (
	"context"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"testing"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

// targetsOf takes paths, of which those that end in a slash are only emptied.
func targetsOf(paths string) (targets []cleanup.Target) {
	for path := range strings.FieldsSeq(paths) {
		target := cleanup.Target{Path: path}
		if strings.HasSuffix(path, "/") {
			target.Options = []cleanup.Option{cleanup.EmptyMountedRoot()}
		}
		targets = append(targets, target)
	}
	return targets
}

func TestPlansOfSeveralTargetsAreWhatGoes(t *testing.T) {
	for name, c := range map[string]struct {
		layout        []string
		targets, keep string
		want          string // for each plan: unmount, delete, keep, entries, and how many refusals
	}{
		"nested":   {[]string{"file /a/f", "file /a/b/f", "tmpfs /a/b/v"}, "/a /a/b", "", "[] [/a] [] 2 0; [/a/b/v] [/a/b] [] 3 0"},
		"repeated": {[]string{"file /a/f"}, "/a /a", "", "[] [] [] 0 0; [] [/a] [] 2 0"},
		"an emptied root in another": {
			[]string{"file /a/f", "tmpfs /a/disk", "file /a/disk/f"}, "/a /a/disk/", "", "[] [/a/f] [/a/disk] 1 0; [] [/a/disk/f] [] 1 0",
		},
		"a root on a mount that goes": {[]string{"tmpfs /a/v", "file /a/v/d/f"}, "/a /a/v/d", "", "[/a/v] [/a] [] 2 0; [] [] [] 0 0"},
		"two paths to one directory": {
			[]string{"file /a/d/f", "tmpfs /a/v", "bind /a /b"}, "/a/d /a/v /b/", "", "[] [/a/d] [] 2 0; [/a/v] [/a/v] [] 1 0; [] [] [] 0 0",
		},
		"a kept root":                   {[]string{"file /a/b/f", "file /c"}, "/a/b /c", "/a", "[] [] [/a/b] 0 0; [] [/c] [] 1 0"},
		"a bind that goes with another": {[]string{"file /a/src/f", "bind /a/src /b/v"}, "/a /b", "", "[] [/a] [] 3 0; [/b/v] [/b] [] 2 0"},
		"a bind that is kept": {
			[]string{"file /a/src/f", "file /a/f", "bind /a/src /b/v"}, "/a /b", "/b/v", "[] [/a/f] [/a/src] 1 0; [] [] [/b/v] 0 0",
		},
		"a bind that stays": {[]string{"file /a/f", "bind /b/src /c/v"}, "/a /b", "", "[] [] [] 0 0; [] [] [] 0 1"},
		"a copy that the unmount leaves": {
			[]string{"bind /c /a/v", "bind /a/src /a/v/inner"}, "/a", "", "[/a/v/inner /a/v] [] [] 0 1",
		},
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, c.layout...)
				keep := cleanup.Keep(strings.Fields(c.keep)...)
				plans, err := cleanup.PreviewAll(t.Context(), targetsOf(c.targets), keep)
				h.Must(t, err)
				var got []string
				entries, refusals := 0, 0
				for _, plan := range plans {
					var points []string
					for _, m := range plan.Unmount {
						points = append(points, m.Path)
					}
					got = append(got, fmt.Sprint(points, plan.Delete, plan.Keep, plan.Entries, len(plan.Refused)))
					entries, refusals = entries+plan.Entries, refusals+len(plan.Refused)
				}
				if strings.Join(got, "; ") != c.want {
					t.Errorf("got %s", strings.Join(got, "; "))
				}
				err = cleanup.TeardownAll(t.Context(), targetsOf(c.targets), keep, cleanup.OnEvent(func(cleanup.Event) { entries-- }))
				if entries != 0 || (err != nil) != (refusals > 0) {
					t.Errorf("the teardown gave %v, and deleted %d entries fewer than planned", err, entries)
				}
			})
		})
	}
}

func TestKeptPathOutsideEveryRootIsThePathOfItsError(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /a/f", "file /b/f")
		plans, err := cleanup.PreviewAll(t.Context(), targetsOf("/a"), cleanup.Keep("/a/f", "/b/f"))
		h.WantError(t, err, fs.ErrInvalid)
		if failure := h.WantFailures(t, err, "/b/f")[0]; plans != nil || failure.Op != mount.OpPreview {
			t.Errorf("got %v, %v", plans, err)
		}
	})
}

func TestGuardLearnsItsStage(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "dir /a", "dir /b", "dir /c")
		got := []cleanup.Stage{cleanup.StageOf(t.Context())}
		guard := cleanup.Guard(func(ctx context.Context) error { got = append(got, cleanup.StageOf(ctx)); return nil })
		h.Must(t, cleanup.TeardownAll(t.Context(), []cleanup.Target{{Path: "/a", Options: []cleanup.Option{guard}}}))
		h.Must(t, cleanup.RemoveMountPoint(t.Context(), "/b", guard))
		h.Must(t, cleanup.SafeRemoveAll(t.Context(), "/c", guard))
		first, second := cleanup.BeforeUnmount, cleanup.BeforeRemoval
		if !slices.Equal(got, []cleanup.Stage{"", first, second, first, second, second}) {
			t.Errorf("got %q", got)
		}
	})
}
