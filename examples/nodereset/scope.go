package main

import (
	"cmp"
	"path"
	"slices"
)

// A scope is all that the reset takes away: the targets and the volumes mounted in them.
// Its methods take a file or mount of any namespace, and return its name, which is its path
// under one of our targets, or "" if the reset leaves it alone.
type scope struct {
	ours    *table
	targets []target
	roots   []place // of each target
	kept    []string

	volumes, outside map[string][]*mounted // our mounts in and outside the targets, by device
	sites            map[*mounted]string
	// originals are the mounts of ours. One on the same site elsewhere is a mere copy.
	originals map[[2]place]bool
}

func newScope(ours *table, targets []target) *scope {
	s := &scope{ours: ours, originals: map[[2]place]bool{}, volumes: map[string][]*mounted{}, outside: map[string][]*mounted{}, sites: map[*mounted]string{}}
	for _, t := range targets {
		if !t.isTree() {
			continue
		}
		holder := ours.lookUp(path.Dir(t.real))
		if t.Action == empty { // its disk stays, and is what is emptied
			holder = ours.lookUp(t.real)
		}
		s.targets, s.roots, s.kept = append(s.targets, t), append(s.roots, holder.placeOf(t.real)), append(s.kept, t.keep...)
	}
	for _, m := range ours.mounts {
		group := s.outside
		if s.goes(m) {
			group = s.volumes
		}
		group[m.shows.device] = append(group[m.shows.device], m)
		s.originals[[2]place{m.site(), m.shows}] = true
	}
	return s
}

func (s *scope) isKept(name string) bool {
	return slices.ContainsFunc(s.kept, func(kept string) bool { return within(name, kept) })
}

func (s *scope) isRoot(name string, actions ...action) bool {
	return slices.ContainsFunc(s.targets, func(t target) bool { return t.real == name && slices.Contains(actions, t.Action) })
}

// spell takes no notice of what is kept.
func (s *scope) spell(p place) string {
	for i, root := range s.roots {
		if p.within(root) {
			return rebase(p.path, root.path, s.targets[i].real)
		}
	}
	return ""
}

// mountPoint names the site of a mount that is in a target, at whatever depth of mounts.
func (s *scope) mountPoint(m *mounted) string {
	name, known := s.sites[m]
	if known || m.parent == nil {
		return name
	}
	s.sites[m] = "" // a table that changed while it was read may hold a loop
	if outer := s.mountPoint(m.parent); outer != "" {
		name = rebase(m.point, m.parent.point, outer)
	} else {
		name = s.spell(m.site())
	}
	s.sites[m] = name
	return name
}

func (s *scope) goes(m *mounted) bool {
	name := s.mountPoint(m)
	return name != "" && !slices.ContainsFunc(s.kept, func(kept string) bool { return within(name, kept) || within(kept, name) })
}

// file names the file at p, which lies on m.
func (s *scope) file(m *mounted, p string) string {
	if s.goes(m) {
		return rebase(p, m.point, s.mountPoint(m))
	}
	return s.stored(m.placeOf(p))
}

func (s *scope) stored(p place) string {
	if name := s.spell(p); !s.isKept(name) {
		return name
	}
	return ""
}

// resolve is for a socket's path, which the kernel shows as it was typed. It follows only the symlinks that
// are known already, because looking for others could hang on a dead mount.
func (s *scope) resolve(p string) string {
	for _, t := range s.targets {
		if within(p, t.Path) {
			return rebase(p, t.Path, t.real)
		}
	}
	if within(p, "/var/run") {
		return rebase(p, "/var/run", "/run")
	}
	return path.Clean(p)
}

// volume names the volume that m is a bind of.
func (s *scope) volume(m *mounted) string {
	outside := s.outside[m.shows.device]
	if m.shows == m.site() || slices.ContainsFunc(outside, func(o *mounted) bool { return o.shows == m.shows }) {
		return "" // a service's bind of a directory on itself, or a mount that the host has too, as of /dev
	}
	// Data that the host has elsewhere is the volume only if it is exactly what the volume shows.
	elsewhere := slices.ContainsFunc(outside, func(o *mounted) bool { return m.shows.within(o.shows) })
	for _, v := range s.volumes[m.shows.device] {
		if m.shows == v.shows || !elsewhere && m.shows.within(v.shows) {
			return s.file(v, rebase(m.shows.path, v.shows.path, v.point))
		}
	}
	return ""
}

// namespace says how the mounts of another namespace use the scope, if they do. Of several binds
// it takes the shortest name: /var/lib/etcd says more than the etc-hosts that every container has.
func (s *scope) namespace(theirs *table, isKubelet bool) use {
	var bind, own use
	for _, m := range theirs.mounts {
		switch point := s.mountPoint(m); {
		case s.originals[[2]place{m.site(), m.shows}]:
		case point == "" || s.isRoot(point, empty, remove):
			if name := cmp.Or(s.stored(m.shows), s.volume(m)); name != "" && (bind.name == "" || len(name) < len(bind.name)) {
				bind = use{name, asBind}
			}
		// A private namespace keeps its copies of the mounts that the host has since unmounted.
		case !m.parent.isSlave && !isKubelet:
		// A copy that an earlier unmount has stranded is, or lies in, one with children. One under
		// another path is part of a view of the whole host.
		case s.goes(m) && point == m.point && len(m.children) == 0 && (s.mountPoint(m.parent) == "" || s.isRoot(s.mountPoint(m.parent), empty, remove)):
			own = use{point, asOwnMount}
		}
	}
	return cmp.Or(bind, own)
}
