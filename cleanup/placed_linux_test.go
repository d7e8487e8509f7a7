package cleanup_test

import (
	"context"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

func TestEmptyIfMountedOrLinked(t *testing.T) {
	type list = []string
	for name, c := range map[string]struct{ layout, left list }{
		"plain":             {list{"file /w/r/d/f"}, nil},
		"a file":            {list{"file /w/r"}, nil},
		"missing":           {list{"dir /w"}, nil},
		"on a disk":         {list{"tmpfs /w/r", "file /w/r/d/f"}, list{"r*"}},
		"linked":            {list{"link /w/r data", "file /w/data/d/f"}, list{"data", "r"}},
		"linked to a disk":  {list{"link /w/r data", "tmpfs /w/data", "file /w/data/d/f"}, list{"data*", "r"}},
		"linked to nothing": {list{"link /w/r data"}, list{"r"}},
	} {
		for entry, call := range map[string]func(context.Context, string, ...cleanup.Option) error{"Teardown": cleanup.Teardown, "SafeRemoveAll": cleanup.SafeRemoveAll} {
			t.Run(name+" "+entry, func(t *testing.T) {
				h.Run(t, func(t *testing.T) {
					h.Build(t, c.layout...)
					plan, err := cleanup.Preview(t.Context(), "/w/r", cleanup.EmptyIfMountedOrLinked())
					if before := contents(t, "/w"); err != nil || len(plan.Unmount)+len(plan.Refused) > 0 || plan.Entries != len(before)-len(c.left) {
						t.Errorf("got %+v, %v for %q", plan, err, before)
					}
					h.Must(t, call(t.Context(), "/w/r", cleanup.EmptyIfMountedOrLinked()))
					if got := contents(t, "/w"); !slices.Equal(got, c.left) {
						t.Errorf("left %q, want %q", got, c.left)
					}
				})
			})
		}
	}
}

func TestVolumeThatArrivesOnAPlainRootIsNotTakenForItsDisk(t *testing.T) {
	for _, asking := range []string{"first", "second"} {
		t.Run(asking, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "file /r/f", "file /volume/precious")
				arrive := func() { h.Build(t, "bind /volume /r") }
				guard := onSecondAsking(arrive)
				if asking == "first" {
					guard = cleanup.Guard(func(context.Context) error { arrive(); return nil })
				}
				h.WantError(t, cleanup.Teardown(t.Context(), "/r", cleanup.EmptyIfMountedOrLinked(), guard), unix.ESTALE)
				h.WantMounts(t, "/r", "/r")
				h.WantFiles(t, "/volume/precious")
			})
		})
	}
}

func TestFakeSaysWhetherTheRootIsOnADisk(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /w/disk/f", "file /w/plain/f")
		fake := mounttest.New("/w/disk", "/w/disk/v", "/w/plain/v")
		for _, root := range []string{"/w/disk", "/w/plain"} {
			h.Must(t, cleanup.Teardown(t.Context(), root, cleanup.EmptyIfMountedOrLinked(), cleanup.WithUnmount(mount.WithMounter(fake))))
		}
		if entries, _ := os.ReadDir("/w/disk"); len(entries) > 0 || !slices.Equal(fake.Paths(), []string{"/w/disk"}) {
			t.Errorf("left %v and %q", entries, fake.Paths())
		}
		h.WantEntries(t, "/w", "disk")
	})
}
