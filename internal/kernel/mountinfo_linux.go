package kernel

import (
	"bytes"
	"cmp"
	"errors"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// errUnparsableLine does not quote the line, because mount options may hold passwords.
var errUnparsableLine = errors.New("the mount table has a line that cannot be parsed")

// A parser reads one mountinfo file.
type parser struct {
	expectedLines int               // how many to expect
	stopAtID      uint64            // if set, the ID of the last mount that is wanted
	overlays      map[uint64]string // if set, gets the options of each overlay

	mounts []mounttree.Mount
	done   bool
	err    error
}

// The kernel takes three times as long to write a table as we take to parse it. So once a table has
// turned out to be long, each chunk is parsed while the next is read.
const minChunk, maxChunk = 2 << 10, 64 << 10

func (p *parser) parse(t *worker.Task, fd int) ([]mounttree.Mount, error) {
	var parsing sync.WaitGroup
	var buffer []byte
	p.mounts = make([]mounttree.Mount, 0, p.expectedLines)
	for size, atEnd := minChunk, false; !atEnd; size = min(2*size, maxChunk) {
		var err error
		buffer, atEnd, err = readMore(t, fd, buffer, size)
		parsing.Wait()
		if err != nil || p.done {
			return p.mounts, cmp.Or(p.err, err)
		}
		// A line has no limit: one overlay's options can fill megabytes.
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
		} else if p.parseChunk(chunk); p.done {
			break
		}
	}
	return p.mounts, p.err
}

// readMore appends at least size bytes, or all that is left. It stops when its task is abandoned:
// the kernel takes time quadratic in a stack's depth to write the table.
func readMore(t *worker.Task, fd int, buffer []byte, size int) (_ []byte, atEnd bool, err error) {
	for wanted := len(buffer) + size; len(buffer) < wanted && !atEnd && err == nil; err = cmp.Or(err, t.Ctx.Err()) {
		buffer = slices.Grow(buffer, os.Getpagesize())
		var n int
		n, err = sys.RetryCount(func() (int, error) { return unix.Read(fd, buffer[len(buffer):][:os.Getpagesize()]) })
		buffer, atEnd = buffer[:len(buffer)+max(n, 0)], n == 0
		t.NoteProgress()
	}
	return buffer, atEnd, err
}

func (p *parser) parseChunk(chunk string) {
	for line := range strings.Lines(chunk) {
		m, options, ok := parseLine(line)
		if !ok {
			p.done, p.err = true, errUnparsableLine
			return
		}
		if len(p.mounts) == cap(p.mounts) {
			p.mounts = slices.Grow(p.mounts, len(p.mounts)) // append would copy a large table five times over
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

// parseLine reads one line of mountinfo, as proc_pid_mountinfo(5) describes it:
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

// cutFields fills fields from the start of text. Unlike strings.Split it allocates nothing.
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
