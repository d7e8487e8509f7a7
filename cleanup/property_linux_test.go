package cleanup_test

import (
	"errors"
	"math"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"go.uber.org/multierr"
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/internal/testing/layouts"
	"github.com/teardown/teardown/mount"
)

// A history knows which step made each mount, which the library cannot.
type history struct {
	steps  []layouts.Step
	madeBy map[int]int // mount ID to index in steps
	table  map[int]*mountinfo.Info
	cloned bool // torn down from a clone of the namespace
}

func within(path, dir string) bool {
	return dir == "/" || path == dir || strings.HasPrefix(path, dir+"/")
}

// locate returns where in m's filesystem a path below m is.
func locate(m *mountinfo.Info, below string) string {
	return path.Join(m.Root, strings.TrimPrefix(below, m.Mountpoint))
}

func (hi *history) apply(t *testing.T, arena *layouts.Real, step layouts.Step) {
	t.Helper()
	if !arena.Apply(step) {
		return
	}
	hi.steps = append(hi.steps, step)
	for _, m := range h.Table(t) {
		if hi.table[m.ID] == nil {
			hi.madeBy[m.ID] = len(hi.steps) - 1
		}
		hi.table[m.ID] = m
	}
}

// expendable returns the mounts that are copies of what was mounted inside, or
// that fall under one of the documented limits.
func (hi *history) expendable() map[int]bool {
	mayGo, stepMayGo := map[int]bool{}, map[int]bool{}
	for known := -1; known < len(mayGo); {
		known = len(mayGo)
		for id, m := range hi.table {
			step := hi.madeBy[id]
			original := m.Mountpoint == hi.steps[step].Target
			// A copy of the tree may go with the copies in it, but not with what the host made there.
			onExpendable := mayGo[m.Parent] && step >= hi.madeBy[m.Parent] && (!original || hi.orderLost(m))
			if within(hi.steps[step].Target, layouts.Root) || stepMayGo[step] || onExpendable || hi.underLimit(m) || hi.recopied(m, mayGo) {
				mayGo[id] = true
				stepMayGo[step] = stepMayGo[step] || original
			}
		}
	}
	return mayGo
}

// orderLost reports whether even the host's table has only copies of m, in any order.
func (hi *history) orderLost(m *mountinfo.Info) bool {
	return hi.steps[hi.madeBy[m.ID]].FromPeer
}

// isRedundant reports whether m shows the very directory that it covers, and hides no mount.
func (hi *history) isRedundant(m *mountinfo.Info) bool {
	for _, n := range hi.table {
		if n != m && n.Parent == m.Parent && within(n.Mountpoint, m.Mountpoint) {
			return false
		}
	}
	parent := hi.table[m.Parent]
	return parent != nil && parent.Minor == m.Minor && locate(parent, m.Mountpoint) == m.Root
}

// recopied reports whether m lies in the directory that is bound on the root, and is the
// copy of an expendable mount there that a later recursive bind made.
func (hi *history) recopied(m *mountinfo.Info, mayGo map[int]bool) bool {
	inBound := hi.sitsOn(m, func(site string, n *mountinfo.Info) bool { return n.Mountpoint == layouts.Root && within(site, n.Root) })
	return inBound && m.Mountpoint != hi.steps[hi.madeBy[m.ID]].Target && hi.sitsOn(m, func(site string, parent *mountinfo.Info) bool {
		for id, n := range hi.table {
			if n.Parent == parent.ID && locate(parent, n.Mountpoint) == site && n.Minor == m.Minor && n.Root == m.Root &&
				mayGo[id] && hi.madeBy[id] < hi.madeBy[m.ID] {
				return true
			}
		}
		return false
	})
}

// underLimit reports whether m is in the root's own directory seen by another path. Where
// the order is lost, m may also cover the source of a bind, or lie in that of one on the root.
func (hi *history) underLimit(m *mountinfo.Info) bool {
	if hi.orderLost(m) && hi.sitsOn(m, func(site string, n *mountinfo.Info) bool {
		return within(n.Mountpoint, layouts.Root) && site == n.Root || n.Mountpoint == layouts.Root && within(site, n.Root)
	}) {
		return true
	}
	for ; m != nil; m = hi.table[m.Parent] {
		if hi.sitsOn(m, func(site string, n *mountinfo.Info) bool {
			return within(path.Dir(layouts.Root), n.Mountpoint) && within(site, locate(n, layouts.Root))
		}) {
			return true
		}
	}
	return false
}

// sitsOn reports whether m's place in its parent's filesystem matches for some mount of that.
func (hi *history) sitsOn(m *mountinfo.Info, matches func(site string, n *mountinfo.Info) bool) bool {
	parent := hi.table[m.Parent]
	if parent == nil || !within(parent.Mountpoint, layouts.Arena) {
		return false
	}
	site := locate(parent, m.Mountpoint)
	for _, n := range hi.table {
		if n.Major == parent.Major && n.Minor == parent.Minor && matches(site, n) {
			return true
		}
	}
	return false
}

// An outcome says how far a teardown got.
type outcome struct {
	refused    bool // a mount was left under the root's path
	doubtful   bool // and that was for a twin under the path of the disk that the root is bound from
	removed    bool
	unforeseen bool // the preview was wrong about whether it would succeed
}

// tearDownRandom checks the promises on one layout, and again after following the hints.
func tearDownRandom(t *testing.T, seed uint64, steps []layouts.Step, mounter mount.Mounter) outcome {
	t.Helper()
	arena := layouts.NewReal(t)
	defer arena.Close()
	hi := &history{madeBy: map[int]int{}, table: map[int]*mountinfo.Info{}, cloned: seed%5 == 0}
	for _, step := range slices.Concat([]layouts.Step{{Verb: "shared", Target: layouts.Arena}}, steps) {
		hi.apply(t, arena, step)
	}
	var err error
	var refused, unforeseen bool
	with := cleanup.WithUnmount(mount.WithMounter(mounter))
	tearDown := func() {
		opts, removed := []cleanup.Option{with}, 0
		try := func() cleanup.Plan {
			plan, planErr := cleanup.Preview(t.Context(), layouts.Root, opts...)
			h.Must(t, planErr)
			if _, statErr := os.Lstat(layouts.Root); statErr == nil && len(plan.Refused)+len(plan.Delete) == 0 {
				t.Errorf("the preview neither deletes nor refuses anything: %+v", plan)
			}
			err = cleanup.Teardown(t.Context(), layouts.Root, append(opts, cleanup.OnEvent(func(cleanup.Event) { removed++ }))...)
			return plan
		}
		plan := try()
		hasDependents := err != nil && strings.Contains(err.Error(), "IgnoreDependentMounts")
		if hasDependents && removed == 0 {
			opts = append(opts, cleanup.IgnoreDependentMounts())
			plan = try()
		}
		// The refusal is right exactly if going on costs a mount its source.
		if lost := mountsWithoutSource(t); err == nil && hasDependents != (len(lost) > 0) {
			t.Errorf("refused for a dependent mount: %v; these lost their sources: %q", hasDependents, lost)
		}
		refused = checkResult(t, err)
		if err != nil && removed > 0 {
			t.Errorf("it failed after deleting %d entries", removed)
		}
		unforeseen = (err != nil) != (len(plan.Refused) > 0)
		if remedyErr := followHints(t, err, opts...); remedyErr != nil {
			t.Errorf("following the hints gave %v", remedyErr)
		}
	}
	if hi.cloned {
		layouts.InClone(t, tearDown)
	} else {
		tearDown()
	}
	h.WantFiles(t, arena.Files...)
	hi.checkOutside(t)
	if t.Failed() {
		t.Fatalf("seed %d, cloned %v: %q gave %v", seed, hi.cloned, hi.steps, err)
	}
	return outcome{refused: refused, doubtful: refused && strings.Contains(err.Error(), "the root is a bind"), removed: err == nil, unforeseen: unforeseen}
}

func mountsWithoutSource(t *testing.T) (paths []string) {
	t.Helper()
	for _, m := range h.Table(t) {
		source, deleted := strings.CutSuffix(m.Root, "//deleted")
		if deleted && path.Base(source) != path.Base(layouts.Root) { // another name of the root does not count
			paths = append(paths, m.Mountpoint)
		}
	}
	return paths
}

// checkResult reports whether a mount was left.
func checkResult(t *testing.T, err error) (refused bool) {
	t.Helper()
	if errors.Is(err, mount.ErrPropagation) {
		return true
	}
	// A directory cannot go while a mount that is out of reach sits on it by another path.
	for _, failure := range multierr.Errors(err) {
		h.WantError(t, failure, unix.EBUSY, mount.ErrMountsRemain)
	}
	if err == nil {
		h.WantGone(t, layouts.Root)
	}
	if hiddenFromAbove := slices.Contains(h.Mounts(t, layouts.Arena), path.Dir(layouts.Root)); hiddenFromAbove {
		return false
	}
	// A stack that goes only with its mount point stays if nothing may be deleted.
	left := h.Mounts(t, layouts.Root)
	if hasStack := len(slices.Compact(slices.Clone(left))) < len(left); err == nil || !hasStack {
		h.WantMounts(t, layouts.Root)
	}
	return len(left) > 0
}

// followHints passes a remedy for each failure, until there is no error or no remedy that loses nothing.
func followHints(t *testing.T, err error, opts ...cleanup.Option) error {
	t.Helper()
	if err == nil || len(opts) > 20 {
		return err
	}
	for _, each := range multierr.Errors(err) {
		failure := new(mount.Error)
		switch errors.As(each, &failure); {
		case slices.Contains(failure.Remedies, "Keep"):
			opts = append(opts, cleanup.Keep(failure.KeepPath))
		case slices.Contains(failure.Remedies, "StrictIsolation"):
			opts = append(opts, cleanup.WithUnmount(mount.StrictIsolation()))
		case slices.Contains(failure.Remedies, "KeepDir"):
			opts = append(opts, cleanup.KeepDir())
		case slices.Contains(failure.Remedies, "EmptyMountedRoot"):
			opts = append(opts, cleanup.EmptyMountedRoot())
		default:
			return each
		}
	}
	return followHints(t, cleanup.Teardown(t.Context(), layouts.Root, opts...), opts...)
}

func (hi *history) checkOutside(t *testing.T) {
	t.Helper()
	after, mayGo := h.Table(t), hi.expendable()
	for id, m := range hi.table {
		stays := slices.ContainsFunc(after, func(n *mountinfo.Info) bool { return n.ID == id })
		if !stays && !within(m.Mountpoint, layouts.Root) && !mayGo[id] && !hi.isRedundant(m) {
			t.Errorf("lost the mount at %s, made by %q", m.Mountpoint, hi.steps[hi.madeBy[id]])
		}
	}
}

func tearDownMany(t *testing.T, total int, generate func(seed uint64) []layouts.Step) (refused, doubtful, removed int) {
	t.Helper()
	unforeseen := 0
	for seed := range uint64(total) {
		got := tearDownRandom(t, seed, generate(seed), mount.System())
		if byTable := tearDownRandom(t, seed, generate(seed), h.Wrapped{Mounter: mount.System()}); got.refused != byTable.refused {
			t.Fatalf("seed %d: %+v, but by the table alone %+v", seed, got, byTable)
		}
		if got.refused {
			refused++
		} else if got.removed {
			removed++
		}
		if got.doubtful {
			doubtful++
		}
		if got.unforeseen {
			unforeseen++
		}
	}
	t.Logf("of %d layouts, %d ended with no mount left, and %d with the directory gone too; %d were refused for a doubtful twin; the preview was wrong about %d",
		total, total-refused, removed, doubtful, unforeseen)
	if unforeseen > 1+total/100 {
		t.Error("the preview was wrong about more than 1%")
	}
	return refused, doubtful, removed
}

func TestRandomLayoutsLoseNothing(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		total := layouts.Count(300)
		allowed := func(share float64) float64 {
			expected := share * float64(total)
			if total < 10_000 {
				return expected + 2*math.Sqrt(expected) // sampling error: which seeds are refused depends on the kernel
			}
			return expected
		}
		refused, doubtful, removed := tearDownMany(t, total, layouts.Random)
		if float64(refused-doubtful) > allowed(0.002) || float64(doubtful) > allowed(0.004) {
			t.Error("more than 0.4% were refused for a doubtful twin, or more than 0.2% for another cause")
		}
		if left := total - refused - removed; float64(left) > allowed(0.007) {
			t.Errorf("in %d layouts the mounts went and the directory did not", left)
		}
	})
}

func TestHintForAMountUnderAnotherNameOfTheRoot(t *testing.T) {
	const seed = 6555 // of the few layouts that refuse such a mount
	h.Run(t, func(t *testing.T) { tearDownRandom(t, seed, layouts.Tangled(seed), mount.System()) })
}

// A copy outside the root shows a directory in it. In one it goes though the first look takes it for
// foreign, and in the other it stays though the first look takes it for the tree's.
func TestDependentCopyThatTheFirstListingMisjudges(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		tearDownRandom(t, 2473, layouts.Random(2473), mount.System())
		tearDownRandom(t, 6196, layouts.Tangled(6196), mount.System())
	})
}

func TestTangledLayoutsLoseNothing(t *testing.T) {
	h.Run(t, func(t *testing.T) { tearDownMany(t, layouts.Count(150), layouts.Tangled) })
}
