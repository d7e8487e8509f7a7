package mount_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func TestLayoutsAreCleared(t *testing.T) {
	for name, c := range map[string]struct {
		layout  []string
		outside []string // all that must be left under /out
	}{
		"nested":               {layout: []string{"tmpfs /r", "tmpfs /r/a", "tmpfs /r/a/b", "tmpfs /r/c"}},
		"six stacked binds":    {layout: append([]string{"tmpfs /out", "private /out"}, slices.Repeat([]string{"bind /out /r/v"}, 6)...), outside: []string{"/out"}},
		"hidden by a cover":    {layout: []string{"tmpfs /r/v/inner", "tmpfs /r/v"}},
		"hidden twice":         {layout: []string{"tmpfs /r/a/b/c", "tmpfs /r/a/b", "tmpfs /r/a", "tmpfs /r/a/b", "tmpfs /r"}},
		"root bound on itself": {layout: []string{"bind /r /r", "tmpfs /r/a", "tmpfs /r/a/b", "tmpfs /r/c"}},
		"cover with a symlink on a hidden mount's path": {
			layout:  []string{"tmpfs /out/m", "tmpfs /r/v/d/m", "tmpfs /r/v", "link /r/v/d /out"},
			outside: []string{"/out/m"},
		},
		"symlink to an outside mount": {layout: []string{"tmpfs /out/m", "link /r/l /out/m", "tmpfs /r/v"}, outside: []string{"/out/m"}},
		"file and device binds":       {layout: []string{"file /src/f", "bind /src/f /r/f", "bind /dev/null /r/null", "bind /proc/self/ns/net /r/netns"}},
	} {
		t.Run(name, func(t *testing.T) {
			eachWay(t, func(t *testing.T, way mount.Option) {
				h.Build(t, c.layout...)
				h.Must(t, mount.UnmountTree(t.Context(), "/r", way))
				h.WantMounts(t, "/r")
				h.WantMounts(t, "/out", c.outside...)
			})
		})
	}
}

func TestSiblingWithTheSamePrefixIsUntouched(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /r/a", "tmpfs /r-backup", "tmpfs /r-backup/a")
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way))
		h.WantMounts(t, "/r")
		h.WantMounts(t, "/r-backup", "/r-backup", "/r-backup/a")
	})
}

func TestLayersDoubledByPropagation(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		doublings := 12
		if testing.Short() {
			doublings = 8
		}
		h.Build(t, slices.Repeat([]string{"bind /src /r/v"}, doublings)...)
		if layers := len(h.Mounts(t, "/r")) + len(h.Mounts(t, "/src")); layers != 1<<doublings-1 {
			t.Fatalf("made %d layers", layers)
		}
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way))
		h.WantMounts(t, "/r")
		h.WantMounts(t, "/src")
	})
}

func TestDeepStackNeedsFewTableReads(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, slices.Repeat([]string{"tmpfs /r/v"}, 300)...)
		counter := &listCounter{Mounter: mount.System()}
		h.Must(t, mount.UnmountTree(t.Context(), "/r", mount.WithMounter(counter)))
		h.WantMounts(t, "/r")
		if counter.lists > 10 {
			t.Errorf("read the table %d times", counter.lists)
		}
	})
}

func TestOddNames(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		const root = "/r \n\\040"
		var want []string
		for _, name := range []string{"a b", "a\tb", "a\nb", `a\b`, `a\040b`, "\xff\xfe", "a (deleted)", "a#b", "cr\r", "-"} {
			h.Mount(t, "tmpfs", root+"/"+name, "")
			want = append(want, root+"/"+name)
		}
		listed, err := mount.List(t.Context(), root, way)
		h.Must(t, err)
		if got := paths(listed); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
			t.Errorf("listed %q", got)
		}
		h.Must(t, mount.UnmountTree(t.Context(), root, way))
		h.WantMounts(t, root)
	})
}

func TestPathLongerThanAnyBuffer(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Expect("/r")
		h.Mkdir(t, "/r")
		h.Must(t, os.Chdir("/r"))
		name := strings.Repeat(" ", 250) // four bytes each in the table, for a line over 64 KiB
		for range 80 {
			h.Must(t, os.Mkdir(name, 0o755))
			h.Must(t, os.Chdir(name))
		}
		for _, dir := range []string{"one", "two"} {
			h.Must(t, os.Mkdir(dir, 0o755))
			h.Must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, ""))
		}
		h.Must(t, os.Chdir("/"))
		h.Must(t, mount.UnmountTree(t.Context(), "/r"+strings.Repeat("/"+name, 80)+"/one", way))
		if left := len(h.Mounts(t, "/r")); left != 1 {
			t.Fatalf("%d mounts are left, want 1", left)
		}
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way))
		h.WantMounts(t, "/r")
	})
}

func TestReadOnlyBindAndDeletedSource(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "bind /src/ro /r/ro", "bind /src/dir /r/dir", "file /src/f", "bind /src/f /r/f")
		h.Must(t, unix.Mount("", "/r/ro", "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""))
		h.Must(t, os.Remove("/src/dir"))
		h.Must(t, os.Remove("/src/f"))
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way))
		h.WantMounts(t, "/r")
	})
}

func TestMountsHiddenFromAboveAreNotPartOfTheTree(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /out/m", "tmpfs /top/r/d/m", "tmpfs /top", "link /top/r/d /out", "tmpfs /top/r/v")
		h.Must(t, mount.UnmountTree(t.Context(), "/top/r", way))
		h.WantMounts(t, "/top", "/top", "/top/r/d/m")
		h.WantMounts(t, "/out", "/out/m")
	})
}

func TestKeepRoot(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /r/hidden", "tmpfs /r", "tmpfs /r", "tmpfs /r/a", "tmpfs /r/a/b")
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way, mount.KeepRoot()))
		h.WantMounts(t, "/r", "/r", "/r", "/r/hidden")
	})
}

func TestKeepSparesParentsAndWhatIsHidden(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /r/a", "tmpfs /r/a/kept/hidden", "tmpfs /r/a/kept", "tmpfs /r/a/kept/child", "tmpfs /r/a/other", "tmpfs /r/b")
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way, keep("/r/a/kept"), mount.Detach(mount.FromStart)))
		h.WantMounts(t, "/r", "/r/a", "/r/a/kept", "/r/a/kept/hidden")
	})
}

func TestListGivesTheOrderAndChangesNothing(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /r", "tmpfs /r/v/inner", "tmpfs /r/v", "tmpfs /r/v/top")
		listed, err := mount.List(t.Context(), "/r", way)
		h.Must(t, err)
		if got, want := paths(listed), []string{"/r/v/top", "/r/v", "/r/v/inner", "/r"}; !slices.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
		h.WantMounts(t, "/r", paths(listed)...)
	})
}

func TestEveryMountGetsOneEvent(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "bind /r /r", "tmpfs /r/a", "tmpfs /r/a/b")
		before := h.Mounts(t, "/r")
		var events h.Events
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way, events.Option()))
		events.Want(t, mount.Unmounted, before...)
	})
}

func TestWithoutModernSystemCalls(t *testing.T) {
	for _, errno := range []unix.Errno{unix.ENOSYS, unix.EPERM} {
		t.Run(fmt.Sprint(int(errno)), func(t *testing.T) {
			eachWay(t, func(t *testing.T, way mount.Option) {
				h.Build(t, "tmpfs /out/m", "tmpfs /r", "tmpfs /r/v/d/m", "tmpfs /r/v", "link /r/v/d /out", "rbind /dev /r/dev", "link /l /")
				h.Block(t, errno, unix.SYS_OPENAT2, unix.SYS_STATX, unix.SYS_STATMOUNT, unix.SYS_NAME_TO_HANDLE_AT)
				h.Must(t, mount.UnmountTree(t.Context(), "l/r", way))
				h.WantMounts(t, "/r")
				h.WantMounts(t, "/out", "/out/m")
			})
		})
	}
}

func TestSystemUnmountsOnlyTheMountItWasGiven(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /out/m", "tmpfs /r/v/d/m", "tmpfs /r/stack")
		listed, err := mount.List(t.Context(), "/r")
		if len(listed) != 2 || err != nil {
			t.Fatalf("got %v, %v", listed, err)
		}
		h.Build(t, "tmpfs /r/v", "link /r/v/d /out", "tmpfs /r/stack")
		before := h.Table(t)
		for _, m := range listed {
			for _, mode := range []mount.Mode{{}, {Detach: true}, {Force: true}} {
				h.WantError(t, mount.System().Unmount(t.Context(), m, mode), unix.EINVAL)
			}
			h.WantError(t, mount.System().MakeSlave(t.Context(), m), unix.EINVAL)
		}
		for i, m := range h.Table(t) {
			if *m != *before[i] {
				t.Errorf("%v became %v", before[i], m)
			}
		}
	})
}

// The ID of a mount that has gone can pass to an outside one, so it is no guard
// against a symlink.
func TestSystemFollowsNoSymlinkEvenToTheRightID(t *testing.T) {
	for _, blocked := range [][]uint32{nil, {unix.SYS_OPENAT2}} {
		t.Run(fmt.Sprint(len(blocked)), func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "tmpfs /out/m", "link /r/d /out")
				h.Block(t, unix.ENOSYS, blocked...)
				listed, err := mount.List(t.Context(), "/out")
				h.Must(t, err)
				listed[0].Path = "/r/d/m"
				h.WantError(t, mount.System().Unmount(t.Context(), listed[0], mount.Mode{}), unix.EINVAL)
				h.WantMounts(t, "/out", "/out/m")
			})
		})
	}
}
