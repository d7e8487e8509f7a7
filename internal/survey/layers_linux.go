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

func (v *view) overlayKey(n *mounttree.Node) overlayKey {
	return overlayKey{deviceOf(n), v.overlays[n.ID]}
}

// An overlay is one overlay filesystem, and what is known of its layers.
type overlay struct {
	key     overlayKey
	mounts  []site
	layers  []layer // the top layer comes first
	guesses []guess
	// mayChange is set if a guess went through a mount on an entry of a root. After the unmount, the same
	// path may lead into the root.
	mayChange bool
	answer    answer // guarded by resultsMu
}

// A site is a mount, with the view that lists it.
type site struct {
	view *view
	node *mounttree.Node
}

// A layer is a path in an overlay's options.
type layer struct {
	option string // "upperdir", "lowerdir", "workdir" or "datadir"
	path   string
}

// isListed reports whether the kernel reads the layer when the overlay's top directory is listed.
func (l layer) isListed() bool { return l.option == "upperdir" || l.option == "lowerdir" }

// A guess is an entry of a root that a layer's path leads to.
type guess struct {
	backing backing
	layer   layer
	view    *view // the view in which the path leads there
	top     *file // what the top layer's path leads to in that view, or nil
}

// findLayers returns, for each overlay, its layers in the roots.
func (r *removal) findLayers() map[overlayKey][]backing {
	var doubtful []*overlay
	for _, o := range r.overlaysToCheck() {
		if r.guessLayers(o) {
			r.cleared[o.key] = !o.mayChange
		} else {
			doubtful = append(doubtful, o)
		}
	}
	watched := r.askOverlays(doubtful)
	allWatched := !slices.ContainsFunc(r.roots.all, func(root *root) bool { return !watched[root.mountID] })
	found := map[overlayKey][]backing{}
	for _, o := range doubtful {
		var told answer
		withResults(func() { told = o.answer })
		found[o.key] = r.combine(o, told, watched)
		r.cleared[o.key] = len(found[o.key]) == 0 && told.listed && allWatched
	}
	return found
}

// overlaysToCheck returns the overlays of all views, except those that an earlier survey has cleared for
// every query. An overlay's layers never change.
func (r *removal) overlaysToCheck() (overlays []*overlay) {
	var earlier []*removal
	for _, q := range r.queries {
		if q.request.Dependents && !slices.Contains(earlier, q.earlier().survey) {
			earlier = append(earlier, q.earlier().survey)
		}
	}
	byKey := map[overlayKey]*overlay{}
	r.survey.eachMount(func(v *view, n *mounttree.Node) {
		if n.FSType != "overlay" {
			return
		}
		key := v.overlayKey(n)
		if !slices.ContainsFunc(earlier, func(e *removal) bool { return e == nil || !e.cleared[key] }) {
			r.cleared[key] = true
			return
		}
		if byKey[key] == nil {
			byKey[key] = &overlay{key: key, layers: parseLayers(key.options)}
			overlays = append(overlays, byKey[key])
		}
		byKey[key].mounts = append(byKey[key].mounts, site{v, n})
	})
	return overlays
}

// guessLayers sets o.guesses. It reports whether every layer plainly lies outside the roots.
func (r *removal) guessLayers(o *overlay) (plain bool) {
	located := make([][]*file, len(o.layers))
	for _, v := range r.viewsThatMayHaveMounted(o) {
		var near []string
		var top *file
		for _, m := range o.mounts {
			if m.view == v {
				near = append(near, path.Dir(m.node.Path))
			}
		}
		for i, l := range o.layers {
			for _, f := range r.locate(v, l.path, near) {
				if i == 0 {
					top = f
					near = slices.Insert(near, 0, f.path)
				}
				for _, b := range r.backingsAt(f, Layer) {
					o.guesses = append(o.guesses, guess{b, l, v, top})
				}
				o.mayChange = o.mayChange || r.passesMountOnEntry(f)
				located[i] = append(located[i], f)
			}
		}
	}
	plain = len(o.guesses) == 0
	for i, l := range o.layers {
		plain = plain && path.IsAbs(l.path) && slices.ContainsFunc(located[i], func(f *file) bool { return r.looksLike(f, l) })
	}
	return plain
}

// viewsThatMayHaveMounted returns the views in which o's paths may have been given. A container may
// have mounted o for itself, or for the host under a shared mount, but never as its own root.
func (r *removal) viewsThatMayHaveMounted(o *overlay) []*view {
	views := r.survey.hostViews()
	hostHasIt := slices.ContainsFunc(o.mounts, func(m site) bool { return r.survey.isHostWide(m.view) })
	for _, m := range o.mounts {
		parent := m.node.Parent
		if m.view.isContainer && parent != nil && (parent.PeerGroup != 0 || !hostHasIt) && !slices.Contains(views, m.view) {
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
	empty, err := sys.IsEmptyDir(r.survey.reach(f))
	return !r.survey.proc.failedOutside(err) && !empty
}

// combine returns the layers that the kernel has named, and the guesses that it has not disproved.
func (r *removal) combine(o *overlay, told answer, watched map[uint64]bool) (found []backing) {
	for _, l := range told.layers {
		hits := r.roots.atPath(l.Path)
		if n := r.survey.own.table.Node(l.MountID); n != nil {
			hits = nil
			if l.Path != "/" && mounttree.Within(l.Path, n.Path) {
				hits = r.roots.on(n, l.Path)
			}
		}
		for _, h := range hits {
			found = append(found, backing{hit: h, role: Layer})
		}
	}
	// An answer without any layer disproves nothing: the kernel may have answered from a cached listing.
	isComplete := told.listed && len(told.layers) > 0
	for _, g := range o.guesses {
		isNamed := slices.ContainsFunc(found, func(b backing) bool { return b.hit == g.backing.hit })
		isUnnamed := isComplete && g.layer.isListed() && watched[g.backing.hit.root.mountID]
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
	slash := g.view.table.MountAt("/")
	isSlash := slash != nil && deviceOf(slash) == o.key.device
	if g.top == nil || g.top.stat == nil {
		return isSlash && g.top == nil
	}
	fd, err := r.survey.open(g.top, unix.O_PATH)
	if r.survey.proc.failedOutside(err) {
		return false
	}
	defer fd.Close()
	_, topBirthTime, _, _ := sys.UniqueMountIDAndBirthTime(fd)
	return (isSlash || r.looksLike(g.top, o.layers[0])) && told.hasStatus && topBirthTime != 0 && told.birthTime != topBirthTime
}
