package survey

// This file finds the layers of overlays that lie in a root. Runtimes rarely leave usable paths in an
// overlay's options: they mount layers through temporary binds, or give relative paths or descriptors.
// So unless the paths plainly lead to directories outside the roots, the kernel is asked. Its answer
// replaces the guesses that were made from the paths.

import (
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
)

// An overlayKey identifies one overlay filesystem, which can have mounts in many namespaces.
type overlayKey struct {
	device  uint64
	options string
}

func (m mount) overlayKey() overlayKey { return overlayKey{deviceOf(m.Node), m.view.overlays[m.ID]} }

// An overlay is one overlay filesystem, and what is known of its layers.
type overlay struct {
	key     overlayKey
	mounts  []mount
	layers  []layer // the top layer comes first
	guesses []guess
	answer  answer // guarded by resultsMu
}

// isListed reports whether the kernel reads the layer when the overlay's top directory is listed.
func (l layer) isListed() bool { return l.option == "upperdir" || l.option == "lowerdir" }

// A guess is an entry of a root that a layer's path leads to.
type guess struct {
	backing
	layer layer
	view  *view // the view in which the path leads there
	top   *file // what the top layer's path leads to in that view, or nil
}

// findLayers returns, for each overlay, its layers in the roots.
func (r *removal) findLayers() map[overlayKey][]backing {
	doubtful := slices.DeleteFunc(r.overlaysToCheck(), r.clearByPaths)
	r.askOverlays(doubtful)
	allWatched := !slices.ContainsFunc(r.roots, func(root *root) bool { return !r.watched[root.MountID] })
	found := map[overlayKey][]backing{}
	for _, o := range doubtful {
		var told answer
		withResults(func() { told = o.answer })
		found[o.key] = r.combine(o, told)
		r.cleared[o.key] = len(found[o.key]) == 0 && told.listed && allWatched
	}
	return found
}

// overlaysToCheck returns the overlays of all views, except those that an earlier survey has cleared for
// every query. An overlay's layers never change.
func (r *removal) overlaysToCheck() (overlays []*overlay) {
	var earlier []*removal
	for _, q := range r.queries {
		if e := q.earlier().survey; q.Dependents && !slices.Contains(earlier, e) {
			earlier = append(earlier, e)
		}
	}
	byKey := map[overlayKey]*overlay{}
	for _, m := range r.mounts {
		if m.FSType != "overlay" {
			continue
		}
		key := m.overlayKey()
		if !slices.ContainsFunc(earlier, func(e *removal) bool { return e == nil || !e.cleared[key] }) {
			r.cleared[key] = true
			continue
		}
		o := byKey[key]
		if o == nil {
			o = &overlay{key: key, layers: parseLayers(key.options)}
			byKey[key], overlays = o, append(overlays, o)
		}
		o.mounts = append(o.mounts, m)
	}
	return overlays
}

// clearByPaths sets o.guesses. It reports whether every layer plainly lies outside the roots.
func (r *removal) clearByPaths(o *overlay) bool {
	located := make([][]*file, len(o.layers))
	for _, v := range r.viewsThatMayHaveMounted(o) {
		var near []string
		var top *file
		for _, m := range o.mounts {
			if m.view == v {
				near = append(near, path.Dir(m.Path))
			}
		}
		for i, l := range o.layers {
			for _, f := range r.locate(v, l.path, near) {
				if i == 0 {
					top, near = f, slices.Insert(near, 0, f.path)
				}
				for _, b := range r.backingsAt(f, Layer) {
					o.guesses = append(o.guesses, guess{b, l, v, top})
				}
				located[i] = append(located[i], f)
			}
		}
	}
	for i, l := range o.layers {
		if len(o.guesses) > 0 || !path.IsAbs(l.path) || !slices.ContainsFunc(located[i], func(f *file) bool { return r.looksLike(f, l) }) {
			return false
		}
	}
	r.cleared[o.key] = !slices.ContainsFunc(slices.Concat(located...), r.passesMountOnEntry)
	return true
}

// passesMountOnEntry reports whether the way to f leads through a mount on an entry of a root. After the
// unmount, the same path may lead into the root.
func (r *removal) passesMountOnEntry(f *file) bool {
	passes := func(path string) bool { return len(r.onEntries[f.view.MountAt(path)]) > 0 }
	return passes(f.path) || slices.ContainsFunc(f.links, passes)
}

// viewsThatMayHaveMounted returns the views in which o's paths may have been given. A container may
// have mounted o for itself, or for the host under a shared mount, but never as its own root.
func (r *removal) viewsThatMayHaveMounted(o *overlay) []*view {
	views := r.hostViews()
	hostHasIt := slices.ContainsFunc(o.mounts, func(m mount) bool { return m.view.isHostWide })
	for _, m := range o.mounts {
		if m.view.isContainer && m.Parent != nil && (m.Parent.PeerGroup != 0 || !hostHasIt) && !slices.Contains(views, m.view) {
			views = append(views, m.view)
		}
	}
	return views
}

// looksLike reports whether f can be taken for the layer l without asking the kernel. An empty lower
// directory cannot: it may be the mount point that a temporary bind has left behind.
func (r *removal) looksLike(f *file, l layer) bool {
	switch {
	case f.stat == nil:
		return mounttree.IsNetwork(f.fence) // To ask would be to wait for the server.
	case l.option != "lowerdir", f.stat.Nlink > 2: // Each subdirectory adds a link.
		return true
	}
	empty, err := sys.IsEmptyDir(r.reach(f))
	return !r.failedOutside(err) && !empty
}

// combine returns the layers that the kernel has named, and the guesses that it has not disproved.
func (r *removal) combine(o *overlay, told answer) (found []backing) {
	for _, l := range told.layers {
		var hits []hit
		switch n := r.own.Node(l.MountID); {
		case n == nil:
			hits = r.byPath.find(l.Path)
		case l.Path != "/" && mounttree.Within(l.Path, n.Path):
			hits = r.hitsOn(n, l.Path)
		}
		found = append(found, asBackings(hits, Layer, nil)...)
	}
	// An answer without any layer disproves nothing: the kernel may have answered from a cached listing.
	isComplete := told.listed && len(told.layers) > 0
	for _, g := range o.guesses {
		isNamed := slices.ContainsFunc(found, func(b backing) bool { return b.hit == g.hit })
		isUnnamed := isComplete && g.layer.isListed() && r.watched[g.MountID]
		if isNamed || !isUnnamed && !r.isLookalike(o, g, told) {
			found = append(found, g.backing)
		}
	}
	return found
}

// isLookalike reports whether o's paths were given in another view than g's, where they meant other
// directories. That happens in a container that runs its own containerd. The container's "/" is an
// overlay whose options name host paths such as /var/lib/containerd/.../12/fs, and the inner containerd
// may have created the same path inside the container.
//
// An overlay's top directory has the birth time of its top layer, so another birth time shows that the
// top layer's path leads to another directory. That says little if it may be the mount point of a
// temporary bind.
func (r *removal) isLookalike(o *overlay, g guess, told answer) bool {
	slash := g.view.MountAt("/")
	isSlash := slash != nil && deviceOf(slash) == o.key.device
	if g.top == nil || g.top.stat == nil {
		return isSlash && g.top == nil
	}
	fd, err := r.openFile(g.top, unix.O_PATH)
	if r.failedOutside(err) {
		return false
	}
	defer fd.Close()
	_, topBirthTime, _, _ := sys.UniqueMountIDAndBirthTime(fd)
	return (isSlash || r.looksLike(g.top, o.layers[0])) && told.hasStatus && topBirthTime != 0 && told.birthTime != topBirthTime
}
