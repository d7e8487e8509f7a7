package mounttest

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"unicode"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/mount"
)

const (
	// maxLines is ten times the mounts that the kernel allows a namespace by default.
	maxLines = 1_000_000
	// maxLineLength is twice an overlay's 500 layers, each with the longest path.
	maxLineLength = 4 << 20
)

// Parse returns a namespace with the mounts of a captured /proc/PID/mountinfo, or
// of some of its lines. CRLF, a byte order mark, UTF-16 with one, blank lines, spaces
// around a line and doubled spaces between fields make no difference.
//
// Anything else is refused with its line and its cause, and never with its mount
// options: a damaged or wrapped line, colour codes, a prompt, a prefix from grep or a
// log, two captures in one, and /proc/mounts or the output of mount or findmnt, which
// have no mount IDs. So is a capture of more than 1,000,000 lines, blank ones included,
// or with a line of 4 MiB or more. Only the mounts are kept in memory.
func Parse(mountinfo io.Reader) (*Mounter, error) {
	c := capture{index: map[uint64]int{}}
	if err := c.read(mountinfo); err != nil {
		return nil, err
	}
	if len(c.mounts) == 0 {
		return nil, errors.New("mountinfo has no lines")
	}
	if err := c.checkRoots(); err != nil {
		return nil, err
	}
	if err := c.checkLoops(); err != nil {
		return nil, err
	}
	m := &Mounter{}
	m.world.load(c.mounts)
	return m, nil
}

// A capture is the mounts that have been read, and where they stood.
type capture struct {
	mounts []mounttree.Mount
	lines  []int
	index  map[uint64]int // by mount ID
}

func lineError(line int, cause error) error { return fmt.Errorf("mountinfo line %d: %w", line, cause) }

func (c *capture) read(mountinfo io.Reader) error {
	lines, number := scanLines(mountinfo), 1
	for ; lines.Scan(); number++ {
		if err := c.add(number, bytes.TrimFunc(lines.Bytes(), isPadding)); err != nil {
			if lines.Err() != nil {
				break // which is why the line is cut short
			}
			return lineError(number, err)
		}
	}
	switch err := lines.Err(); {
	case errors.Is(err, bufio.ErrTooLong):
		return lineError(number, fmt.Errorf("it reaches the limit of %d MiB for one line", maxLineLength>>20))
	case err != nil:
		return fmt.Errorf("read mountinfo: line %d: %w", number, err)
	}
	return nil
}

func isPadding(char rune) bool { return unicode.IsSpace(char) || char == '\ufeff' }

func (c *capture) add(number int, line []byte) error {
	if number > maxLines {
		return fmt.Errorf("the limit is %d lines, blank ones included", maxLines)
	}
	if len(line) == 0 {
		return nil
	}
	m, err := parseLine(string(line))
	if err != nil {
		return explain(string(line), err)
	}
	if earlier, taken := c.index[m.ID]; taken {
		return fmt.Errorf("mount ID %d is on line %d too; give one capture at a time", m.ID, c.lines[earlier])
	}
	c.index[m.ID] = len(c.mounts)
	c.mounts, c.lines = append(c.mounts, m), append(c.lines, number)
	return nil
}

// parent returns the index of a mount's parent, or -1. The top of a tree may name itself.
func (c *capture) parent(i int) int {
	if parent, listed := c.index[c.mounts[i].ParentID]; listed && parent != i {
		return parent
	}
	return -1
}

// checkRoots refuses what cannot be one namespace. Two of those have no ID in common.
func (c *capture) checkRoots() error {
	var rootLine, orphanLine int
	for i, m := range c.mounts {
		switch line := c.lines[i]; {
		case m.ID == 0 && m.Path == "/" && orphanLine != 0:
			return lineError(line, fmt.Errorf("mount ID 0 on / is the kernel's first mount, yet it follows line %d, whose parent is missing", orphanLine))
		case c.parent(i) >= 0:
		case m.Path != "/":
			orphanLine = line
		case rootLine != 0:
			return lineError(line, fmt.Errorf("it begins a second tree at /, after that of line %d; give one capture at a time", rootLine))
		default:
			rootLine = line
		}
	}
	return nil
}

func (c *capture) checkLoops() error {
	climbedFrom := make([]int, len(c.mounts))
	for start, line := range c.lines {
		i := start
		for i >= 0 && climbedFrom[i] == 0 {
			climbedFrom[i], i = line, c.parent(i)
		}
		if i >= 0 && climbedFrom[i] == line {
			return lineError(c.lines[i], fmt.Errorf("the parents of mount %d lead back to it, in a loop", c.mounts[i].ID))
		}
	}
	return nil
}

// load puts the mounts whose parents were not captured on a root of its own,
// which is not listed, as in a chroot.
func (w *world) load(mounts []mounttree.Mount) {
	table, byID := mounttree.NewTable(mounts), make(map[uint64]*node, len(mounts))
	for _, m := range mounts {
		byID[m.ID] = &node{Mount: mount.Mount(m)}
		w.enter(byID[m.ID])
		w.lastID, w.lastGroup = max(w.lastID, m.ID, m.ParentID), max(w.lastGroup, m.PeerGroup, m.Master)
		w.lastMinor = max(w.lastMinor, m.Minor)
	}
	if slash := table.MountAt("/"); slash != nil {
		w.root = byID[slash.ID]
	} else {
		w.root = &node{Mount: mount.Mount{ID: w.missingParent(table), Path: "/", FSRoot: "/"}}
	}
	for _, n := range w.nodes {
		parent := w.root
		if listed := table.Node(n.ID).Parent; listed != nil {
			parent = byID[listed.ID]
		}
		if n != w.root {
			captured := n.ParentID
			n.placeOn(parent, mounttree.Rebase(n.Path, parent.Path, parent.FSRoot))
			n.ParentID = captured
		}
	}
}

// missingParent returns an ID for the root that is not listed, which no listed mount has.
func (w *world) missingParent(table *mounttree.Table) uint64 {
	for _, n := range w.nodes {
		if table.Node(n.ParentID) == nil {
			return n.ParentID
		}
	}
	w.lastID++
	return w.lastID
}
