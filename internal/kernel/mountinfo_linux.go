package kernel

// This file parses the text of a mountinfo file.

import (
	"bytes"
	"cmp"
	"errors"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// errUnparsableLine does not quote the offending line, because mount options may hold passwords.
var errUnparsableLine = errors.New("the mount table has a line that cannot be parsed")

// A parser reads and parses one mountinfo file. The first five fields are optional settings.
type parser struct {
	// dir is the directory in /proc of the thread whose file is read, or "" for the calling thread.
	dir string
	// enough, if not nil, is asked between chunks whether the mounts parsed so far will do.
	enough func([]mounttree.Mount) bool
	// expectedLines is an estimate of the number of lines, used to preallocate mounts.
	expectedLines int
	// stopAtID, if not 0, makes the parser stop after the mount with that mountinfo ID.
	stopAtID uint64
	// overlays, if not nil, receives the filesystem options of each overlayfs mount by mountinfo ID.
	overlays map[uint64]string

	mounts []mounttree.Mount // the mounts parsed so far
	done   bool              // set once stopAtID or an unparsable line has been reached
	err    error             // errUnparsableLine, or nil
}

// A mountinfo file is read in chunks whose size in bytes doubles from minChunk up to maxChunk.
const (
	minChunk = 2 << 10
	maxChunk = 64 << 10
)

// parse reads the mountinfo file that is open as fd, and returns its mounts in order.
//
// The kernel takes three times as long to produce the text as parse takes to parse it. So once the
// table has turned out to be long, a second goroutine parses each chunk while the next is read.
func (p *parser) parse(t *worker.Task, fd sys.FD) ([]mounttree.Mount, error) {
	var parsing sync.WaitGroup
	var buffer []byte
	var atEnd bool
	p.mounts = make([]mounttree.Mount, 0, p.expectedLines)
	for size := minChunk; !atEnd; size = min(2*size, maxChunk) {
		var err error
		buffer, atEnd, err = readMore(t, fd, buffer, size)
		parsing.Wait()
		if err != nil || p.done || !atEnd && p.enough != nil && p.enough(p.mounts) {
			return p.mounts, cmp.Or(p.err, err)
		}
		// Parse only complete lines, and keep the rest in buffer. One line can span many chunks,
		// because the options of an overlayfs mount can fill megabytes.
		end := bytes.LastIndexByte(buffer, '\n') + 1
		if atEnd {
			end = len(buffer)
		}
		chunk := string(buffer[:end])
		buffer = append(buffer[:0], buffer[end:]...)
		if size == maxChunk && !atEnd {
			parsing.Add(1)
			go func() {
				defer parsing.Done()
				p.parseChunk(chunk)
			}()
			continue
		}
		p.parseChunk(chunk)
		if p.done {
			break
		}
	}
	return p.mounts, p.err
}

// readMore appends at least size bytes from fd to buffer, or fewer if it reaches the end of the
// file, which atEnd reports.
//
// readMore reads one page at a time, and stops as soon as the task is abandoned. Reading the whole
// table can take over a minute, because the kernel's time grows with the square of the number of
// mounts that are stacked on one mount point.
func readMore(t *worker.Task, fd sys.FD, buffer []byte, size int) (_ []byte, atEnd bool, err error) {
	wanted := len(buffer) + size
	for len(buffer) < wanted && !atEnd && err == nil {
		buffer = slices.Grow(buffer, os.Getpagesize())
		page := buffer[len(buffer):][:os.Getpagesize()]
		var n int
		n, err = sys.Read(fd, page)
		buffer = buffer[:len(buffer)+n]
		atEnd = n == 0
		t.NoteProgress()
		err = cmp.Or(err, t.Ctx.Err())
	}
	return buffer, atEnd, err
}

// parseChunk parses the complete lines in chunk and appends their mounts to p.mounts. It sets p.done
// if the rest of the file need not be read.
func (p *parser) parseChunk(chunk string) {
	for line := range strings.Lines(chunk) {
		m, options, ok := parseLine(line)
		if !ok {
			p.done = true
			p.err = errUnparsableLine
			return
		}
		if len(p.mounts) == cap(p.mounts) {
			// Double the capacity. append grows a large slice by only about a quarter, and so would
			// copy a large table about five times over.
			p.mounts = slices.Grow(p.mounts, len(p.mounts))
		}
		p.mounts = append(p.mounts, m)
		if m.FSType == "overlay" && p.overlays != nil {
			p.overlays[m.ID] = options
		}
		if p.stopAtID != 0 && m.ID == p.stopAtID {
			p.done = true
			return
		}
	}
}

// parseLine parses one line of mountinfo. options is the last field, the filesystem's options, and
// ok is false if the line is malformed. proc_pid_mountinfo(5) describes the format:
//
//	36 25 8:1 /dir /mount/point rw,noatime shared:1 master:2 - ext4 /dev/sda1 rw,discard
func parseLine(line string) (m mounttree.Mount, options string, ok bool) {
	var mount [6]string
	var filesystem [2]string
	head, tail, _ := strings.Cut(line, " - ")
	propagation, hasMount := cutFields(head, mount[:])
	options, hasFilesystem := cutFields(tail, filesystem[:])
	if !hasMount || !hasFilesystem {
		return m, "", false
	}
	m, err := mounttree.FromFields(mount[:], filesystem[:])
	return m, strings.TrimSuffix(options, "\n"), err == nil && m.SetPropagation(propagation)
}

// cutFields fills fields with the first space-separated fields of text, and returns the rest of
// text. ok is false if text has too few fields. Unlike strings.Split, cutFields does not allocate.
func cutFields(text string, fields []string) (rest string, ok bool) {
	ok = true
	for i := range fields {
		if !ok {
			return "", false
		}
		fields[i], text, ok = strings.Cut(text, " ")
	}
	return text, true
}
