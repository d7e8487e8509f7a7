package survey

import (
	"bytes"
	"cmp"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// procfs reads files in /proc for one worker task. All paths are relative to /proc. A file that cannot
// be read comes back as empty, and procfs remembers why, so that the failure cannot pass for "nothing".
type procfs struct {
	task   *worker.Task
	buffer []byte // reused by list and read
	// denied is set when a read is refused for lack of rights. Whoever tests it clears it first.
	denied bool
	// err is the first failure that was neither that nor the end of a process. It fails the survey.
	err error
}

// failed reports whether err is non-nil, and remembers it unless it means that the file has gone.
func (p *procfs) failed(err error) bool {
	p.task.NoteProgress()
	switch err {
	case nil, unix.ENOENT, unix.ESRCH, unix.EINVAL: // The mountinfo of a process that is ending gives EINVAL.
	case unix.EACCES, unix.EPERM:
		p.denied = true
	default:
		p.err = cmp.Or(p.err, err)
	}
	return err != nil
}

// failedOutside is failed for a call that has reached another filesystem than /proc. A dead disk or
// server there is nobody's trouble, so only a lack of descriptors or memory fails the survey.
func (p *procfs) failedOutside(err error) bool {
	p.task.NoteProgress()
	if sys.IsOutOfResources(err) {
		p.err = cmp.Or(p.err, err)
	}
	return err != nil
}

// result returns the error that makes what has been read incomplete, if any.
func (p *procfs) result() error { return cmp.Or(p.task.Ctx.Err(), p.err) }

// exists reports whether a file opens, or would open with more rights.
func (p *procfs) exists(path string) bool {
	fd, err := p.task.Namespace.OpenProc(path, unix.O_RDONLY)
	if p.failed(err) {
		return err == unix.EACCES || err == unix.EPERM
	}
	fd.Close()
	return true
}

// list returns the names in a directory.
func (p *procfs) list(path string) (names []string) {
	fd, err := p.task.Namespace.OpenProc(path, unix.O_RDONLY)
	if p.failed(err) {
		return nil
	}
	defer fd.Close()
	p.buffer = slices.Grow(p.buffer[:0], os.Getpagesize())
	p.failed(sys.ReadDir(fd, p.buffer[:cap(p.buffer)], func(entry sys.DirEntry) bool {
		names = append(names, entry.Name)
		p.task.NoteProgress()
		return p.result() == nil
	}))
	return names
}

// read returns the contents of a file.
func (p *procfs) read(path string) string { return p.readUpTo(path, nil, os.Getpagesize()) }

// readUpTo reads a file in pieces of the given size, and returns what precedes the first occurrence of
// end, or the whole file if end is nil. The kernel generates only as much text as is read.
func (p *procfs) readUpTo(path string, end []byte, piece int) string {
	fd, err := p.task.Namespace.OpenProc(path, unix.O_RDONLY)
	if p.failed(err) {
		return ""
	}
	defer fd.Close()
	p.buffer = p.buffer[:0]
	for p.result() == nil {
		p.buffer = slices.Grow(p.buffer, piece)
		n, err := sys.Read(fd, p.buffer[len(p.buffer):][:piece])
		if p.failed(err) || n == 0 {
			break
		}
		p.buffer = p.buffer[:len(p.buffer)+n]
		if i := bytes.Index(p.buffer, end); end != nil && i >= 0 {
			return string(p.buffer[:i])
		}
	}
	return string(p.buffer)
}

// readlink returns the target of a symlink. It returns unknownPath if the target is too long to show.
func (p *procfs) readlink(path string) string {
	target, err := p.task.Namespace.ReadProcLink(path)
	if err == unix.ENAMETOOLONG {
		return unknownPath
	}
	p.failed(err)
	return target
}
