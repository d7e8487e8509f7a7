package mounttest

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"unicode"

	"github.com/teardown/teardown/internal/mounttree"
)

const (
	// maxLines is the most lines that Parse reads. It is ten times the number of mounts that the
	// kernel allows in a namespace by default (the sysctl fs.mount-max).
	maxLines = 1_000_000
	// maxLineLength is the size in bytes at which Parse refuses a line. It is about twice what an
	// overlay mount needs for the kernel's maximum of 500 layers, each with a path of 4096 bytes.
	maxLineLength = 4 << 20
)

// Parse returns a fake that has the mounts listed in a copy of /proc/PID/mountinfo. The input may
// be a whole mount table or only some of its lines. Parse reads one line at a time, and keeps none of
// the mount options but the layers of an overlay, which count as those of [Mounter.Overlay] do. A
// relative layer may start in any directory above the overlay's mount point or upper directory.
//
// Parse accepts the harmless changes that come from saving or pasting a table: CRLF or CR line
// endings, a byte order mark, UTF-16 with a byte order mark, blank lines, white space around a
// line, and extra spaces between fields.
//
// Parse refuses:
//
//   - /proc/mounts and the output of mount or findmnt, because they have no mount IDs;
//   - a line that is damaged, wrapped or joined to another line;
//   - colour codes, a shell prompt, or a prefix that grep or a log has put before a line;
//   - two mount tables in one input, or an input with no mounts;
//   - more than 1,000,000 lines, counting blank lines, or a line of 4 MiB or more.
//
// The error gives the number of the line at fault and the cause. It never quotes mount options,
// which can contain passwords.
func Parse(mountinfo io.Reader) (*Mounter, error) {
	t := parsedTable{indexByID: map[uint64]int{}, layers: map[uint64][]string{}}
	if err := t.read(mountinfo); err != nil {
		return nil, err
	}
	if len(t.mounts) == 0 {
		return nil, errors.New("mountinfo has no lines")
	}
	if err := t.checkOneNamespace(); err != nil {
		return nil, err
	}
	if err := t.checkNoParentLoop(); err != nil {
		return nil, err
	}
	m := newMounter()
	m.ns.load(t.mounts)
	m.ns.loadLayers(t.layers)
	return m, nil
}

// A parsedTable holds the mounts that Parse has read so far, with their line numbers for error
// messages.
type parsedTable struct {
	mounts      []mounttree.Mount
	lineNumbers []int               // lineNumbers[i] is the input line, counted from 1, that mounts[i] came from
	indexByID   map[uint64]int      // maps a mount ID to the index of that mount in mounts
	layers      map[uint64][]string // the layers of each overlay, by mount ID
}

func lineError(line int, cause error) error { return fmt.Errorf("mountinfo line %d: %w", line, cause) }

// read parses every line of mountinfo and adds its mount to the table. It stops at the first error.
func (t *parsedTable) read(mountinfo io.Reader) error {
	lines := newLineScanner(mountinfo)
	number := 1
	for ; lines.Scan(); number++ {
		if err := t.addLine(number, bytes.TrimFunc(lines.Bytes(), isPadding)); err != nil {
			if lines.Err() != nil {
				// The line is incomplete because reading failed, so report the read error instead.
				break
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

// isPadding reports whether char is white space or a byte order mark, which are ignored around a
// line.
func isPadding(char rune) bool { return unicode.IsSpace(char) || char == '\ufeff' }

// addLine parses the input line with the given number and adds its mount to the table. It skips a
// blank line, and refuses a mount ID that an earlier line has used.
func (t *parsedTable) addLine(number int, line []byte) error {
	if number > maxLines {
		return fmt.Errorf("the limit is %d lines, blank ones included", maxLines)
	}
	if len(line) == 0 {
		return nil
	}
	m, layers, err := parseLine(string(line))
	if err != nil {
		return explainRefusal(string(line), err)
	}
	if earlier, taken := t.indexByID[m.ID]; taken {
		return fmt.Errorf("mount ID %d is on line %d too; give one capture at a time", m.ID, t.lineNumbers[earlier])
	}
	t.indexByID[m.ID] = len(t.mounts)
	if layers != nil {
		t.layers[m.ID] = layers
	}
	t.mounts = append(t.mounts, m)
	t.lineNumbers = append(t.lineNumbers, number)
	return nil
}

// parentIndex returns the index of the parent of t.mounts[i], or -1 if the input does not list the
// parent. It also returns -1 for a mount that gives its own ID as its parent ID, which the topmost
// mount of a namespace does.
func (t *parsedTable) parentIndex(i int) int {
	if parent, listed := t.indexByID[t.mounts[i].ParentID]; listed && parent != i {
		return parent
	}
	return -1
}

// checkOneNamespace returns an error if the mounts cannot all come from one mount namespace. Tables
// of two namespaces have no mount ID in common, so the check for repeated IDs does not notice when
// they are pasted together. Such an input has two mounts on "/" whose parents are not listed.
//
// It also refuses a mount on "/" with ID 0, which is the first mount that the kernel makes, if it
// comes after a mount on another path whose parent is not listed.
func (t *parsedTable) checkOneNamespace() error {
	var rootLine int   // the line of the mount on "/" whose parent is not listed, or 0
	var orphanLine int // the latest line with a mount on another path whose parent is not listed, or 0
	for i, m := range t.mounts {
		switch line := t.lineNumbers[i]; {
		case m.ID == 0 && m.Path == "/" && orphanLine != 0:
			return lineError(line, fmt.Errorf(
				"mount ID 0 on / is the kernel's first mount, yet it follows line %d, whose parent is missing", orphanLine))
		case t.parentIndex(i) >= 0:
		case m.Path != "/":
			orphanLine = line
		case rootLine != 0:
			return lineError(line, fmt.Errorf(
				"it begins a second tree at /, after that of line %d; give one capture at a time", rootLine))
		default:
			rootLine = line
		}
	}
	return nil
}

// checkNoParentLoop returns an error if following the parent IDs from some mount leads back to that
// mount.
func (t *parsedTable) checkNoParentLoop() error {
	// Climb from each mount towards "/", and mark each mount on the way with the line number at
	// which the climb started. A climb stops at a marked mount. If the mark is from this climb,
	// there is a loop.
	climbedFrom := make([]int, len(t.mounts))
	for start, line := range t.lineNumbers {
		i := start
		for i >= 0 && climbedFrom[i] == 0 {
			climbedFrom[i] = line
			i = t.parentIndex(i)
		}
		if i >= 0 && climbedFrom[i] == line {
			return lineError(t.lineNumbers[i], fmt.Errorf("the parents of mount %d lead back to it, in a loop", t.mounts[i].ID))
		}
	}
	return nil
}
