package kernel_test

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/internal/testing/layouts"
	"github.com/teardown/teardown/internal/worker"
)

func TestMain(m *testing.M) { h.Main(m) }

// look returns the tree by both ways. The probed one is nil if the table was read for it.
func look(t *testing.T, s mounttree.Root) (probed, listed *mounttree.Tree) {
	t.Helper()
	return lookAt(t, s, kernel.VisibleMounts), lookAt(t, s, kernel.WholeTable)
}

func lookAt(t *testing.T, s mounttree.Root, depth kernel.Depth) (tree *mounttree.Tree) {
	t.Helper()
	h.Must(t, worker.RunWithoutPool(t.Context(), worker.Work{Name: "look"}, func(task *worker.Task) error {
		roots := []*mounttree.Root{&s}
		listing, err := kernel.List(task, kernel.Scope{Roots: roots, Depth: depth, NeedDependents: depth == kernel.RelatedMounts})
		if listing.All == nil || depth >= kernel.RelatedMounts {
			tree = mounttree.NewTable(listing.Mounts).Select(mounttree.Selection{Roots: roots, Allows: func(*mounttree.Node) mounttree.Mode { return mounttree.Mode{} }}, nil)
		}
		return err
	}))
	return tree
}

// verdicts gives all that the engine takes from a tree.
func verdicts(tree *mounttree.Tree) (all []string) {
	for _, n := range tree.UnmountOrder {
		cut, ok := n.RslaveTarget(mounttree.Mode{})
		all = append(all, fmt.Sprint(n.ID, cmp.Or(cut, n).ID, ok, n.ForeignTwin(), n.PathInRoot))
	}
	return append(all, fmt.Sprint(tree.Obstacles, tree.OrderMatters()))
}

func TestMountsAroundTheRootGiveTheSameTreeAsTheWholeTable(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		for seed := range uint64(layouts.Count(300)) {
			arena := layouts.NewReal(t)
			for _, step := range []func(uint64) []layouts.Step{layouts.Random, layouts.Tangled}[seed/2%2](seed) {
				arena.Apply(step)
				s := mounttree.Root{Path: layouts.Root, KeepRoot: seed%2 == 0}
				around, whole := lookAt(t, s, kernel.RelatedMounts), lookAt(t, s, kernel.WholeTable)
				if got, want := verdicts(around), verdicts(whole); !slices.Equal(got, want) {
					t.Fatalf("seed %d, after %q: got %q, want %q", seed, step, got, want)
				}
				if seed == 0 && around.Table.IsMountPoint("/proc") {
					t.Fatal("nothing was left out")
				}
			}
			arena.Close()
		}
	})
}

func TestSubtreeShowsEveryMountUnderThePath(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		under := func(tree *mounttree.Tree) (ids []uint64) {
			for _, n := range tree.UnmountOrder {
				if mounttree.Within(n.Path, layouts.Root) {
					ids = append(ids, n.ID)
				}
			}
			return ids
		}
		answered := 0
		for seed := range uint64(layouts.Count(300)) {
			arena := layouts.NewReal(t)
			for _, step := range layouts.Tangled(seed) {
				arena.Apply(step)
				s := mounttree.Root{Path: layouts.Root, KeepRoot: seed%2 == 0}
				subtree, listed := lookAt(t, s, kernel.Subtree), lookAt(t, s, kernel.WholeTable)
				if subtree != nil && (!agree(subtree, listed) || !slices.Equal(under(subtree), under(listed))) {
					t.Fatalf("seed %d, after %q: got %v, listed %v", seed, step, subtree.UnmountOrder, listed.UnmountOrder)
				} else if subtree != nil && len(subtree.UnmountOrder) > 0 {
					answered++
				}
			}
			arena.Close()
		}
		if answered == 0 && sys.KernelAtLeast(6, 8) {
			t.Error("the table was read every time")
		}
	})
}

func TestProbeAgreesWithTheTable(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		for seed := range uint64(layouts.Count(300)) {
			arena := layouts.NewReal(t)
			for _, step := range layouts.Tangled(seed) {
				arena.Apply(step)
				probed, listed := look(t, mounttree.Root{Path: layouts.Root, KeepRoot: seed%2 == 0})
				if probed != nil && !agree(probed, listed) {
					t.Fatalf("seed %d, after %q: probed %v, listed %v", seed, step, probed.UnmountOrder, listed.UnmountOrder)
				}
			}
			arena.Close()
		}
	})
}

// agree reports whether the table confirms that each probed mount may be tried unseen.
func agree(probed, listed *mounttree.Tree) bool {
	for _, n := range probed.UnmountOrder {
		same := listed.Table.Node(n.ID)
		if !sys.KernelAtLeast(6, 13) {
			n.Source = same.Source
		}
		if n.Mount != same.Mount || n.PropagationDentry() != same.PropagationDentry() || same.NeedsRslave || !slices.Contains(listed.UnmountOrder, same) {
			return false
		}
	}
	return (len(probed.UnmountOrder) == 0) == (len(listed.UnmountOrder) == 0)
}

func TestProbeAnswersForASmallTreeOnly(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /empty/a/f", "tmpfs /bundle/rootfs", "tmpfs /stack/v", "tmpfs /stack/v",
			"bind /aliased /view", "private /view", "tmpfs /view/v")
		for i := range 500 {
			h.Write(t, fmt.Sprint("/wide/", i))
		}
		time.Sleep(20 * time.Millisecond) // a clock tick, for kernels with coarse timestamps
		for root, want := range map[string]bool{"/empty": true, "/missing": true, "/bundle": sys.KernelAtLeast(6, 8), "/stack": false, "/wide": false, "/aliased": false} {
			if probed, _ := look(t, mounttree.Root{Path: root}); (probed != nil) != want {
				t.Errorf("%s: the probe is sure: %v", root, !want)
			}
		}
	})
}

func TestRenameCannotCarryAMountPastTheProbe(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r/a/d/v", "dir /r/b")
		var over atomic.Bool
		done := make(chan struct{})
		go func() {
			defer close(done)
			for places := []string{"/r/a/d", "/r/b/d"}; !over.Load(); slices.Reverse(places) {
				_ = os.Rename(places[0], places[1])
			}
		}()
		for range layouts.Count(3000) {
			if probed, _ := look(t, mounttree.Root{Path: "/r"}); probed != nil && len(probed.UnmountOrder) == 0 {
				t.Error("the probe is sure that nothing is mounted")
				break
			}
		}
		over.Store(true)
		<-done
		h.Expect("/r")
	})
}
