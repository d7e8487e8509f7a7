package survey

// This file reads /proc and /sys, and sorts their errors.

import (
	"bytes"
	"cmp"
	"context"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// A reader makes a survey's system calls on one goroutine. A relative path is relative to /proc. A file that
// cannot be read comes back as empty, and the reader remembers why, so that a failure cannot pass for "nothing".
type reader struct {
	task *worker.Task
	// failure has the first error that was given to fail as its cause. All readers of a survey share it.
	failure context.Context
	fail    context.CancelCauseFunc

	buffer []byte // reused by list and read
	// denied is set when a read is refused for lack of rights. Whoever tests it clears it first.
	denied bool
}

func newReader(t *worker.Task) *reader {
	failure, fail := context.WithCancelCause(context.Background())
	return &reader{task: t, failure: failure, fail: fail}
}

// on returns a reader for another goroutine of the same survey, which notes its progress on t.
func (p *reader) on(t *worker.Task) *reader {
	return &reader{task: t, failure: p.failure, fail: p.fail}
}

// err returns the error that makes the survey incomplete, if any.
func (p *reader) err() error { return cmp.Or(p.task.Ctx.Err(), context.Cause(p.failure)) }

// failed reports whether err is non-nil. It fails the survey, unless the file is forbidden or has gone.
func (p *reader) failed(err error) bool {
	p.task.NoteProgress()
	switch err {
	case nil, unix.ENOENT, unix.ENOTDIR:
	case unix.ESRCH, unix.EINVAL: // The mountinfo of a process that is ending gives EINVAL.
	case unix.ENODEV, unix.ENXIO: // A device can be removed at any moment.
	case unix.EACCES, unix.EPERM:
		p.denied = true
	default:
		p.fail(err)
	}
	return err != nil
}

// failedOutside is failed for a call that has reached another filesystem than /proc and /sys. A dead disk
// or server there is nobody's trouble, so only a lack of descriptors or memory fails the survey.
func (p *reader) failedOutside(err error) bool {
	p.task.NoteProgress()
	if sys.IsOutOfResources(err) {
		p.fail(err)
	}
	return err != nil
}

// open opens a file for reading. The caller must close the descriptor if ok is set.
func (p *reader) open(name string) (fd sys.FD, ok bool) {
	var err error
	if path.IsAbs(name) {
		fd, err = sys.Open(sys.Cwd, name, unix.O_RDONLY)
	} else {
		fd, err = p.task.Namespace.OpenProc(name, unix.O_RDONLY)
	}
	return fd, !p.failed(err)
}

// list returns the names in a directory.
func (p *reader) list(dir string) (names []string) {
	fd, ok := p.open(dir)
	if !ok {
		return nil
	}
	defer fd.Close()
	p.buffer = slices.Grow(p.buffer[:0], os.Getpagesize())
	p.failed(sys.ReadDir(fd, p.buffer[:cap(p.buffer)], func(entry sys.DirEntry) bool {
		names = append(names, entry.Name)
		p.task.NoteProgress()
		return p.err() == nil
	}))
	return names
}

// read returns the contents of a file, without the final newline.
func (p *reader) read(name string) string {
	return strings.TrimSuffix(p.readUpTo(name, nil, os.Getpagesize()), "\n")
}

// readUpTo reads a file in pieces of the given size, and returns what precedes the first occurrence of
// end, or the whole file if end is nil. The kernel generates only as much text as is read.
func (p *reader) readUpTo(name string, end []byte, piece int) string {
	fd, ok := p.open(name)
	if !ok {
		return ""
	}
	defer fd.Close()
	p.buffer = p.buffer[:0]
	for p.err() == nil {
		p.buffer = slices.Grow(p.buffer, piece)
		n, err := sys.Read(fd, p.buffer[len(p.buffer):][:piece])
		if p.failed(err) || n == 0 {
			break
		}
		p.buffer = p.buffer[:len(p.buffer)+n]
		if before, _, found := bytes.Cut(p.buffer, end); found && end != nil {
			return string(before)
		}
	}
	return string(p.buffer)
}

// readlink returns the target of a symlink in /proc. It returns unknownPath if the target is too long to show.
func (p *reader) readlink(name string) string {
	target, err := p.task.Namespace.ReadProcLink(name)
	if err == unix.ENAMETOOLONG {
		return unknownPath
	}
	p.failed(err)
	return target
}
