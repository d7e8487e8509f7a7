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

// listBothWays returns the tree from a walk of the root and from the whole mount table. walked is
// nil if the walk gave up and the table was read instead.
func listBothWays(t *testing.T, s mounttree.Root) (walked, listed *mounttree.Tree) {
	t.Helper()
	return listAt(t, s, kernel.VisibleMounts), listAt(t, s, kernel.WholeTable)
}

func listAt(t *testing.T, s mounttree.Root, depth kernel.Depth) (tree *mounttree.Tree) {
	t.Helper()
	h.Must(t, worker.RunWithoutPool(t.Context(), worker.Work{Name: "look"}, func(task *worker.Task) error {
		roots := []*mounttree.Root{&s}
		listing, err := kernel.List(task, kernel.Scope{Roots: roots, Depth: depth, NeedTable: depth == kernel.RelatedMounts})
		if listing.All == nil || depth >= kernel.RelatedMounts {
			tree = mounttree.NewTable(listing.Mounts).Select(mounttree.Selection{Roots: roots, AllowedMode: func(*mounttree.Node) mounttree.Mode { return mounttree.Mode{} }}, nil)
		}
		return err
	}))
	return tree
}

// verdicts returns everything that the unmount loop uses from a tree.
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
				around, whole := listAt(t, s, kernel.RelatedMounts), listAt(t, s, kernel.WholeTable)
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
				subtree, listed := listAt(t, s, kernel.Subtree), listAt(t, s, kernel.WholeTable)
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
				walked, listed := listBothWays(t, mounttree.Root{Path: layouts.Root, KeepRoot: seed%2 == 0})
				if walked != nil && !agree(walked, listed) {
					t.Fatalf("seed %d, after %q: walked %v, listed %v", seed, step, walked.UnmountOrder, listed.UnmountOrder)
				}
			}
			arena.Close()
		}
	})
}

// agree reports whether the table confirms that each mount from a walk may be unmounted without
// reading the table.
func agree(walked, listed *mounttree.Tree) bool {
	for _, n := range walked.UnmountOrder {
		same := listed.Table.Node(n.ID)
		if !sys.KernelAtLeast(6, 13) {
			n.Source = same.Source
		}
		if n.Mount != same.Mount || n.PropagationDentry() != same.PropagationDentry() || same.NeedsRslave || !slices.Contains(listed.UnmountOrder, same) {
			return false
		}
	}
	return (len(walked.UnmountOrder) == 0) == (len(listed.UnmountOrder) == 0)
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
			if walked, _ := listBothWays(t, mounttree.Root{Path: root}); (walked != nil) != want {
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
			if walked, _ := listBothWays(t, mounttree.Root{Path: "/r"}); walked != nil && len(walked.UnmountOrder) == 0 {
				t.Error("the probe is sure that nothing is mounted")
				break
			}
		}
		over.Store(true)
		<-done
		h.Expect("/r")
	})
}
