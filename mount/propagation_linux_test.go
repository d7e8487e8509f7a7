package mount_test

import (
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/internal/testing/layouts"
	"github.com/teardown/teardown/mount"
)

var fakeDev = []string{"tmpfs /out", "tmpfs /out/pts", "tmpfs /out/pts"}

func TestPropagation(t *testing.T) {
	devMounts := []string{"/out", "/out/pts", "/out/pts"}
	for name, c := range map[string]struct {
		dev     bool
		layout  []string
		outside []string // all that must be left under /out
	}{
		"recursive bind with stacked and later submounts": {
			dev: true, layout: []string{"rbind /out /r/x/dev", "tmpfs /out/later", "tmpfs /out/pts"},
			outside: append(devMounts, "/out/later", "/out/pts"),
		},
		"recursive bind on the root":       {dev: true, layout: []string{"rbind /out /r", "tmpfs /out/later"}, outside: append(devMounts, "/out/later")},
		"recursive bind under a self-bind": {dev: true, layout: []string{"bind /r /r", "rbind /out /r/x/dev"}, outside: devMounts},
		"recursive bind that is hidden":    {dev: true, layout: []string{"rbind /out /r/x/dev", "tmpfs /r/x"}, outside: devMounts},
		"original that became a slave twice removed": {
			layout:  []string{"tmpfs /out", "tmpfs /out/pts", "rbind /out /r/dev", "slave /out", "shared /out", "bind /out /mid", "slave /out"},
			outside: []string{"/out", "/out/pts"},
		},
		"directory of a disk bound on the root": {
			layout:  []string{"tmpfs /out", "bind /out/kubelet /r", "tmpfs /r/v", "tmpfs /r/v/nested", "tmpfs /r/w", "tmpfs /r/w"},
			outside: []string{"/out"},
		},
		"mount older than the bind on the root": {
			layout:  []string{"tmpfs /out", "tmpfs /out/kubelet/old", "rbind /out/kubelet /r", "tmpfs /r/v"},
			outside: []string{"/out", "/out/kubelet/old"},
		},
		"host's later mount in the directory bound on the root": {
			layout:  []string{"bind /out/source /r", "tmpfs /out/source/late", "tmpfs /r/v"},
			outside: []string{"/out/source/late"},
		},
		"recursive bind under a bound root": {
			layout:  []string{"tmpfs /out", "bind /out/kubelet /r", "rbind /dev /r/x/dev"},
			outside: []string{"/out"},
		},
		"subPath under a bound root": {
			layout:  []string{"tmpfs /out", "bind /out/kubelet /r", "bind /out/source /r/pod/subpath", "tmpfs /out/source/late"},
			outside: []string{"/out", "/out/source/late"},
		},
		"host's mount on a copy of the tree": {
			layout:  []string{"tmpfs /out", "bind /out/kubelet /r", "tmpfs /r/v", "tmpfs /out/kubelet/v/host"},
			outside: []string{"/out", "/out/kubelet/v", "/out/kubelet/v/host"},
		},
		"recursive bind in a second view of the root": {
			layout:  []string{"tmpfs /k", "bind /k /out", "link /r /k/r", "rbind /dev /k/r/x/dev"},
			outside: []string{"/out"},
		},
		"private view of the root": {
			layout:  []string{"bind /r /out", "private /out", "tmpfs /out/v/hidden", "tmpfs /out/v", "rbind /dev /out/v/dev"},
			outside: []string{"/out"},
		},
		"cover copied back onto its source":  {layout: []string{"tmpfs /out", "bind /out /r/v", "bind /other /r/v"}, outside: []string{"/out"}},
		"cover copied back onto a directory": {layout: []string{"bind /out/src /r/v", "bind /out/src /r/v", "tmpfs /r/v"}},
		"second view of the root":            {layout: []string{"tmpfs /k", "bind /k /out", "link /r /k/r", "tmpfs /k/r/v", "tmpfs /k/r/v/n"}, outside: []string{"/out"}},
		"host's own tucked stack, bound in": {
			layout:  []string{"bind /out/a /out/a", "tmpfs /out/a", "rbind /out /r/x"},
			outside: []string{"/out/a", "/out/a", "/out/a"},
		},
		"host's own tucked stack, made later": {
			layout:  []string{"rbind /out /r/x", "bind /out/a /out/a", "tmpfs /out/a"},
			outside: []string{"/out/a", "/out/a", "/out/a"},
		},
		"host's cover that holds a mount": {
			layout:  []string{"bind /out/src /r/v", "tmpfs /out/src", "tmpfs /out/src/m"},
			outside: []string{"/out/src", "/out/src/m"},
		},
		"mount that twins its own parent": {layout: []string{"tmpfs /r", "bind /r /r/a", "tmpfs /r/a/a"}},
		"twin of the mount around it":     {layout: []string{"bind /r/v /r/v", "rbind /r /r/v"}},
		"copy tucked beneath an older mount": {
			layout:  []string{"tmpfs /r/v", "bind /r/v /out", "slave /out", "tmpfs /out/m", "tmpfs /r/v/m"},
			outside: []string{"/out", "/out/m"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachWay(t, func(t *testing.T, way mount.Option) {
				if c.dev {
					h.Build(t, fakeDev...)
				}
				h.Build(t, c.layout...)
				h.Must(t, mount.UnmountTree(t.Context(), "/r", way, mount.FollowRoot()))
				h.WantMounts(t, "/r")
				h.WantMounts(t, "/out", c.outside...)
			})
		})
	}
}

func TestHostKeepsItsDevInEveryMode(t *testing.T) {
	for name, option := range map[string]mount.Option{
		"plain": mount.RetryBusy(0), "lazy": mount.Detach(mount.FromStart), "strict": mount.StrictIsolation(),
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				before := h.Mounts(t, "/dev")
				h.Build(t, "rbind /dev /r/x/dev")
				var events h.Events
				h.Must(t, mount.UnmountTree(t.Context(), "/r", option, events.Option()))
				h.WantMounts(t, "/dev", before...)
				events.Want(t, mount.PropagationCut, "/r/x/dev")
				events.Want(t, mount.CopyLeft, before[1:]...)
				h.Build(t, "bind /dev /later", "tmpfs /dev/new")
				h.WantMounts(t, "/later", "/later", "/later/new") // the host's own propagation is as it was
			})
		})
	}
}

// A clone lists its mounts in the order of the tree, not by age.
func TestHostKeepsItsMountsWhenTheOrderIsLost(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r")
		h.Build(t, fakeDev...)
		h.Build(t, "rbind /out /r/dev")
		layouts.InClone(t, func() {
			h.Build(t, "tmpfs /out/pts")
			h.Must(t, mount.UnmountTree(t.Context(), "/r"))
			h.WantMounts(t, "/r")
		})
		h.WantMounts(t, "/out", "/out", "/out/pts", "/out/pts", "/out/pts")
	})
}

func TestOvermountWhoseUnmountWouldPropagateIsRefused(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /out", "bind /out /r/v", "tmpfs /out", "tmpfs /r/other")
		_, listErr := mount.List(t.Context(), "/r", way)
		for _, err := range []error{listErr, mount.UnmountTree(t.Context(), "/r", way), mount.UnmountTree(t.Context(), "/r", way, mount.Detach(mount.FromStart))} {
			h.WantError(t, err, mount.ErrPropagation, mount.ErrMountsRemain)
			h.WantFailures(t, err, "/r/v")
		}
		h.WantMounts(t, "/out", "/out", "/out")
		h.WantMounts(t, "/r", "/r/v", "/r/v")
	})
}

func TestOvermountMadeThroughAnotherBindOfTheSourceIsForeign(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "bind /out/src /r/v", "bind /out /view", "tmpfs /view/src", "private /view")
		h.WantError(t, mount.UnmountTree(t.Context(), "/r", way), mount.ErrPropagation)
		h.WantMounts(t, "/out", "/out/src")
	})
}

func TestKeptMountIsNotTakenThroughItsTwin(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /r/a", "tmpfs /r/a/v", "rbind /r/a /r/b")
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way, keep("/r/a/v")))
		h.WantMounts(t, "/r", "/r/a", "/r/a/v")
	})
}

func TestKeptParentDoesNotExposeTheHost(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		before := h.Mounts(t, "/dev")
		h.Build(t, "rbind /dev /r/dev")
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way, keep("/r/dev/shm")))
		h.WantMounts(t, "/r", "/r/dev", "/r/dev/shm")
		h.WantMounts(t, "/dev", before...)
	})
}

func TestSlaveNamespaceIsReleased(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /r/v", "tmpfs /r/v/nested", "tmpfs /r/v/nested/more")
		container, _ := h.Namespace(t, "mount --make-rslave /")
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way))
		h.In(t, container, func() { h.WantMounts(t, "/r") })
	})
}

func TestStrictIsolationSparesAnOriginalOutOfSight(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /hide", "private /hide", "tmpfs /hide/dev", "shared /hide/dev", "tmpfs /hide/dev/pts", "rbind /hide/dev /r/dev")
		host, _ := h.Namespace(t, "")
		h.Must(t, unix.Mount("", "/hide", "", unix.MS_REC|unix.MS_PRIVATE, ""))
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way, mount.StrictIsolation()))
		h.WantMounts(t, "/r")
		h.In(t, host, func() { h.WantMounts(t, "/hide/dev", "/hide/dev", "/hide/dev/pts") })
	})
}

func TestStrictIsolationRefusesWhereNoMountCanBeMadeASlave(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /out", "bind /out /r/v", "tmpfs /r/v")
		h.WantError(t, mount.UnmountTree(t.Context(), "/r", way, mount.StrictIsolation()), mount.ErrPropagation)
		h.WantMounts(t, "/out", "/out", "/out")
	})
}

func TestChrootKeepsOriginalsOnItsUnlistedMount(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /jail/out/m", "rbind /jail/out /jail/r/x", "tmpfs /jail/r/v", "tmpfs /jail/r/v/n")
		h.OnOwnThread(t, func() {
			h.Must(t, unix.Chroot("/jail"))
			h.Must(t, os.Chdir("/"))
			h.Must(t, mount.UnmountTree(t.Context(), "/r"))
		})
		h.WantMounts(t, "/jail", "/jail/out/m")
	})
}

func TestViewOfTheHostsDirectoryHasNoClaimOnItsMounts(t *testing.T) {
	for name, c := range map[string]struct {
		layout []string
		root   string
		opts   []mount.Option
	}{
		"private bind": {[]string{"bind /out /jail/dev", "private /jail/dev", "tmpfs /jail/dev/pts"}, "/jail/dev/pts", nil},
		"slave bind":   {[]string{"bind /out /jail/dev", "slave /jail/dev", "tmpfs /out/later"}, "/jail/dev/later", nil},
		"kept root":    {[]string{"bind /out /jail/dev", "tmpfs /jail/dev/v"}, "/jail/dev", []mount.Option{mount.KeepRoot()}},
	} {
		t.Run(name, func(t *testing.T) {
			eachWay(t, func(t *testing.T, way mount.Option) {
				h.Build(t, fakeDev...)
				h.Build(t, c.layout...)
				before := slices.DeleteFunc(h.Mounts(t, "/out"), func(path string) bool { return path == "/out/v" })
				h.Must(t, mount.UnmountTree(t.Context(), c.root, append(c.opts, way)...))
				h.WantMounts(t, "/jail", "/jail/dev")
				h.WantMounts(t, "/out", before...)
			})
		})
	}
}

func TestLazyUnmountSparesTheTwinOfAChildThatNoTableShows(t *testing.T) {
	for name, when := range map[string]mount.When{"as a fallback": mount.AsFallback, "from the start": mount.FromStart} {
		t.Run(name, func(t *testing.T) {
			eachWay(t, func(t *testing.T, way mount.Option) {
				h.Build(t, "tmpfs /host", "tmpfs /host/sub/d/m", "rbind /host/sub /r/v")
				h.Must(t, os.Rename("/host/sub/d", "/host/d"))
				h.WantMounts(t, "/r", "/r/v")
				h.Must(t, mount.UnmountTree(t.Context(), "/r", way, mount.RetryBusy(0), mount.Detach(when)))
				h.WantMounts(t, "/r")
				h.WantMounts(t, "/host", "/host", "/host/d/m")
			})
		})
	}
}

// A pod may have the host's / as a private volume.
func TestSourceThatIsSeenOnlyPrivatelyCountsAsOutOfSight(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /data", "tmpfs /data/sub/disk", "rbind /data/sub /r/v")
		host, _ := h.Namespace(t, "")
		h.Must(t, unix.Mount("", "/data", "", unix.MS_REC|unix.MS_PRIVATE, ""))
		h.Must(t, mount.UnmountTree(t.Context(), "/r", way))
		h.WantMounts(t, "/r")
		h.In(t, host, func() { h.WantMounts(t, "/data", "/data", "/data/sub/disk") })
	})
}

func TestWholeMountBoundOnTheRootKeepsItsOwnWhenTheOrderIsLost(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /k", "tmpfs /out", "tmpfs /out/m", "rbind /out /k/r")
		layouts.InClone(t, func() {
			h.Must(t, mount.UnmountTree(t.Context(), "/k/r"))
			h.WantMounts(t, "/k/r")
		})
		h.WantMounts(t, "/out", "/out", "/out/m")
	})
}
