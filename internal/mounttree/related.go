package mounttree

import "slices"

// maxWanted bounds the paths that Around compares each mount with. With more, it would cost more
// than it saves.
const maxWanted = 32

// FilterRelated returns the mounts that can bear on the roots, in their order. Select finds the same tree
// in them as in the whole table, and on a crowded host it takes a fraction of the time.
//
// They are the mounts at, below and above each root, and the same for every other path that
// shows one of those directories: the twins and the root's other names are there.
func FilterRelated(mounts []Mount, roots []*Root) []Mount {
	if isChroot(mounts) { // there a twin is known only by how its path ends
		return mounts
	}
	f := filter{shown: map[device][]string{}}
	for _, root := range roots {
		f.want(root.Path, true)
	}
	ownWants, kept := len(f.wanted), make([]bool, len(mounts))
	for next := 0; next < len(f.wanted); next++ {
		w := f.wanted[next]
		for i := range mounts {
			switch m := &mounts[i]; {
			case w.below && Within(m.Path, w.path):
				kept[i] = true
				f.show(m, m.FSRoot)
			case !Within(w.path, m.Path):
			case next < ownWants && m.IsNetwork(): // the attempts of all roots in one share are counted together
				return mounts
			case next < ownWants:
				f.show(m, m.locate(w.path))
				fallthrough
			default:
				kept[i] = true
			}
		}
		if next == len(f.wanted)-1 && len(f.shown) <= maxWanted {
			f.wantOtherNames(mounts)
		}
		if len(f.wanted) > maxWanted || len(f.shown) > maxWanted || f.overflows {
			return mounts
		}
	}
	var around []Mount
	for i := range mounts {
		if kept[i] {
			around = append(around, mounts[i])
		}
	}
	return around
}

// isChroot reports whether some mounts lie on one that the table omits.
func isChroot(mounts []Mount) bool {
	i := slices.IndexFunc(mounts, func(m Mount) bool { return m.Path == "/" })
	return i < 0 || slices.ContainsFunc(mounts, func(m Mount) bool {
		return m.ParentID == mounts[i].ParentID && m.ID != mounts[i].ID && m.ParentID != mounts[i].ID
	})
}

type filter struct {
	wanted []wantedPath
	// shown has the directories of each filesystem that the wanted paths show.
	shown     map[device][]string
	overflows bool
}

// A wantedPath stands for the mounts on it and above it, and perhaps those below it.
type wantedPath struct {
	path  string
	below bool
}

func (f *filter) want(path string, below bool) {
	includes := func(w wantedPath) bool { return w.below && Within(path, w.path) || !below && Within(w.path, path) }
	if len(f.wanted) <= maxWanted && !slices.ContainsFunc(f.wanted, includes) {
		f.wanted = append(f.wanted, wantedPath{path, below})
	}
}

func (f *filter) show(m *Mount, location string) {
	known := f.shown[m.device()]
	f.overflows = f.overflows || len(known) == maxWanted
	if !f.overflows && !slices.ContainsFunc(known, func(dir string) bool { return Within(location, dir) }) {
		f.shown[m.device()] = append(known, location)
	}
}

func (f *filter) wantOtherNames(mounts []Mount) {
	for i := range mounts {
		m := &mounts[i]
		for _, location := range f.shown[m.device()] {
			switch {
			case Within(m.FSRoot, location):
				f.want(m.Path, true)
			case Within(location, m.FSRoot):
				f.want(Rebase(location, m.FSRoot, m.Path), true)
			case m.IsNetwork(), m.PeerGroup != 0 && m.Master != 0: // it forbids force, or passes unmounts on
				f.want(m.Path, false)
			}
		}
	}
}
