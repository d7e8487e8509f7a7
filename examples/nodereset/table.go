package main

import (
	"os"
	"path"
	"strings"
)

// A place is a path inside a filesystem. Unlike a path from /, it means the same in
// every mount namespace.
type place struct{ device, path string }

func (p place) within(dir place) bool { return p.device == dir.device && within(p.path, dir.path) }

// A mounted is one line of a process's mount table, linked to the others.
type mounted struct {
	id, parentID string
	point        string
	shows        place
	isSlave      bool

	parent   *mounted
	children map[string]*mounted // by mount point
}

// placeOf takes a path at or below the mount point.
func (m *mounted) placeOf(p string) place {
	return place{m.shows.device, rebase(p, m.point, m.shows.path)}
}

// site is the directory entry that m sits on.
func (m *mounted) site() place { return m.parent.placeOf(m.point) }

// A table answers for paths without asking any filesystem.
type table struct {
	top    *mounted // stands for whatever lies beneath the table's mounts
	mounts []*mounted
}

// readTable takes a process's directory in /proc, and its root as readlink spells it.
func readTable(process, root string) (*table, error) {
	text, err := os.ReadFile(process + "/mountinfo")
	if err != nil {
		return nil, err
	}
	t := &table{top: &mounted{point: "/", shows: place{path: "/"}, children: map[string]*mounted{}}}
	if t.mounts, err = parseMounts(string(text)); err != nil {
		return nil, err
	}
	byID := map[string]*mounted{}
	for _, m := range t.mounts {
		m.point, m.children, byID[m.id] = path.Join(root, m.point), map[string]*mounted{}, m
	}
	for _, m := range t.mounts {
		if m.parent = byID[m.parentID]; m.parent == nil || m.parent == m {
			m.parent = t.top
		}
		m.parent.children[m.point] = m
	}
	return t, nil
}

// lookUp returns the mount that a path without symlinks leads to.
func (t *table) lookUp(p string) *mounted {
	m, walked := t.top, "/"
	for element := range strings.SplitSeq(p, "/") {
		for walked = path.Join(walked, element); m.children[walked] != nil; {
			m = m.children[walked]
		}
	}
	return m
}

func rebase(p, from, to string) string { return path.Join(to, strings.TrimPrefix(p, from)) }
