package adversary_test

import (
	"path"
	"slices"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// A window is a time in which an act can cost something, whatever system calls the
// library makes. docs/guarantees.md lists exactly these, by the same names.
type window struct {
	name string
	// isOpen is asked right after the act, while the victim is still held.
	isOpen func(*history) bool
}

var windows = []*window{start, movedOut, keptLink, newMount, lazyUnmount, expiryMark, reusedID, lateCancel}

var (
	start = &window{"Start", func(hi *history) bool {
		steps := hi.steps
		// Without openat2, the lookup of an inner target that comes first passes through the root.
		for hi.firstTarget != "" && len(steps) > 0 && steps[0].path != hi.firstTarget {
			steps = steps[1:]
		}
		return !slices.ContainsFunc(steps, func(s step) bool { return s.path == path.Base(root) })
	}}
	movedOut = &window{"Moved out", func(hi *history) bool {
		// A descriptor that was opened through a bind has no path once it has left that.
		// In a mount that is detached, as the arena is in a private copy, paths start at its root.
		return slices.ContainsFunc(hi.tracer.open(), func(open string) bool {
			return within(open, outside) || open == "/" || arena+open == outside
		})
	}}
	keptLink = &window{"Kept link", func(hi *history) bool {
		reads := slices.DeleteFunc(slices.Clone(hi.steps), func(s step) bool { return s.name != "readlinkat" || s.path != "current" })
		return len(reads) == 2 || len(reads) == 1 && hi.unmountsNothing // once before each half
	}}
	newMount    = &window{"New mount", (*history).hasLooked}
	lazyUnmount = &window{"Lazy or forced", func(hi *history) bool { return (hi.detach != 0 || hi.force != 0 || hi.ownMounter) && hi.hasLooked() }}
	// A lazy unmount goes by a descriptor, and so takes no mount that has replaced its own.
	forcedUnmount = &window{lazyUnmount.name, func(hi *history) bool { return (hi.force != 0 || hi.ownMounter) && hi.hasLooked() }}
	expiryMark    = &window{"Expiry mark", func(hi *history) bool {
		// A watch on the table begins right before the check.
		for _, s := range slices.Backward(hi.steps) {
			if began := s.name == "poll" || path.Base(s.path) == "mountinfo"; began || s.name == "umount2" {
				return began || hi.held.name == "umount2"
			}
		}
		return false
	}}
	reusedID = &window{"Reused ID", func(hi *history) bool {
		wasHidden := hi.replaced == root+"/d/v" || !hi.hadCover
		return hi.hasLooked() && (hi.kernel == "old" || !h.KernelAtLeast(6, 8) || hi.kernel == "filtered" && wasHidden)
	}}
	lateCancel = &window{"Late cancel", func(hi *history) bool { return hi.held.destroys() }}
)

// made reports whether the victim has made such a step before the one that is held.
func (hi *history) made(matches func(step) bool) bool { return slices.ContainsFunc(hi.steps, matches) }

func (hi *history) hasLooked() bool {
	return hi.made(func(s step) bool { return path.Base(s.path) == "mountinfo" || s.name == "statmount" })
}
