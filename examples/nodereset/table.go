package main

import (
	"errors"
	"os"
	"path"
	"regexp"
	"strconv"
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
	byID := map[string]*mounted{}
	for line := range strings.Lines(string(text)) {
		m, err := parseMount(line)
		if err != nil {
			return nil, err
		}
		t.mounts = append(t.mounts, m)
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

var octalEscape = regexp.MustCompile(`\\[0-3][0-7]{2}`)

// parseMount reads one line of mountinfo, as proc_pid_mountinfo(5) describes it.
func parseMount(line string) (*mounted, error) {
	head, _, _ := strings.Cut(line, " - ")
	fields := strings.Split(head, " ")
	if len(fields) < 6 {
		return nil, errors.New("the mount table has a line that cannot be parsed")
	}
	shows := place{fields[2], strings.TrimSuffix(unescape(fields[3]), "//deleted")}
	return &mounted{id: fields[0], parentID: fields[1], point: unescape(fields[4]), shows: shows, isSlave: strings.Contains(head, " master:")}, nil
}

func unescape(field string) string {
	return octalEscape.ReplaceAllStringFunc(field, func(escape string) string {
		text, _ := strconv.Unquote(`"` + escape + `"`)
		return text
	})
}

func rebase(p, from, to string) string { return path.Join(to, strings.TrimPrefix(p, from)) }
