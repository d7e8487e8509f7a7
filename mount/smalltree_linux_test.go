package mount_test

import (
	"slices"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

// A small tree is found without the table. None of this may depend on that.

func TestKeptTwinThatAWalkCannotSeeStays(t *testing.T) {
	for name, c := range map[string]struct {
		layout []string
		kept   string
	}{
		"inside another mount":  {[]string{"dir /r/v", "bind /r /r/a", "tmpfs /r/v"}, "/r/a/v"},
		"hidden under its twin": {[]string{"bind /r /r/v/view", "tmpfs /r/v"}, "/r/v/view/v"},
	} {
		t.Run(name, func(t *testing.T) {
			eachWay(t, func(t *testing.T, way mount.Option) {
				h.Build(t, c.layout...)
				h.WantError(t, mount.UnmountTree(t.Context(), "/r", way, keep(c.kept)), mount.ErrPropagation)
				h.WantMounts(t, c.kept, c.kept)
			})
		})
	}
}

func TestChildOfTheOnlyMountGoesThoughThatIsKept(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /r/v", "tmpfs /r/v/child")
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way, keep("/r/v")))
		h.WantMounts(t, "/r", "/r/v")
	})
}

func TestEventsShowTheMountsThatListDoes(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /r/a", "bind /r/a /r/b", "slave /r/b", "bind /src /r/c")
		listed, err := mount.List(t.Context(), "/r", way)
		if !slices.Equal(slices.Sorted(slices.Values(paths(listed))), []string{"/r/a", "/r/b", "/r/c"}) || err != nil {
			t.Fatalf("got %v, %v", listed, err)
		}
		var events h.Events
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way, events.Option()))
		events.Want(t, mount.Unmounted, paths(listed)...)
		for _, m := range listed {
			if !slices.Contains(events, mount.Event{Kind: mount.Unmounted, Mount: m}) {
				t.Errorf("no event for %#v in %#v", m, events)
			}
		}
	})
}

func TestCopyThatOutlivesASmallTreeIsReported(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /r/v", "rbind /r /view", "slave /view/v", "tmpfs /view/v/anchor")
		var events h.Events
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way, keep("/view/v/anchor"), events.Option()))
		events.Want(t, mount.CopyLeft, "/view/v")
	})
}
