package diagnose

import (
	"errors"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// procfs reads files in /proc for a worker task. All paths are relative to /proc. A process may exit
// at any moment, so a file that cannot be read is treated as empty and not as an error.
type procfs struct {
	task   *worker.Task
	buffer []byte // reused by read
	// resourceErr is the latest failure for lack of descriptors or memory. Such a failure may have
	// hidden a holder, so the scan returns it as its error.
	resourceErr error
}

// noteFailure reports whether err is non-nil. If err means that descriptors or memory have run out,
// noteFailure also saves it in p.resourceErr.
func (p *procfs) noteFailure(err error) bool {
	if sys.IsOutOfResources(err) {
		p.resourceErr = err
	}
	return err != nil
}

// list returns the names in a directory, or nil if the directory cannot be opened.
func (p *procfs) list(path string) []string {
	fd, err := p.task.Namespace.OpenProc(path, unix.O_RDONLY)
	if p.noteFailure(err) {
		return nil
	}
	dir := os.NewFile(uintptr(fd), path)
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	p.noteFailure(errors.Unwrap(err)) // Package os wraps the errno.
	return names
}

// read returns the contents of a file, or "" if the file cannot be opened. If a read fails or the
// task's context ends, it returns the part that it has read.
func (p *procfs) read(path string) string {
	fd, err := p.task.Namespace.OpenProc(path, unix.O_RDONLY)
	if p.noteFailure(err) {
		return ""
	}
	defer sys.Close(fd)
	p.buffer = p.buffer[:0]
	for p.task.Ctx.Err() == nil {
		p.buffer = slices.Grow(p.buffer, os.Getpagesize())
		n, err := unix.Read(fd, p.buffer[len(p.buffer):cap(p.buffer)])
		if p.noteFailure(err) || n == 0 {
			break
		}
		p.buffer = p.buffer[:len(p.buffer)+n]
		p.task.NoteProgress()
	}
	return string(p.buffer)
}

// readlink returns the target of a symlink, or "" if the link cannot be read.
func (p *procfs) readlink(path string) string {
	target, err := p.task.Namespace.ReadProcLink(path)
	p.noteFailure(err)
	return target
}

// mountIDOf returns the ID of the mount that a link such as "412/cwd" leads to. It opens the link
// with O_PATH, which does not open the file itself and so does not wait for a hung server.
func (p *procfs) mountIDOf(link string) (uint64, error) {
	id, err := p.task.Namespace.MountIDOf(p.task.Namespace.OpenProc(link, unix.O_PATH))
	p.noteFailure(err)
	return id, err
}

// deviceOf returns the device number (st_dev) of the file that a link such as "412/fd/3" leads to,
// or 0 if that cannot be determined.
func (p *procfs) deviceOf(link string) uint64 {
	pathFD, err := p.task.Namespace.OpenProc(link, unix.O_PATH)
	if p.noteFailure(err) {
		return 0
	}
	defer sys.Close(pathFD)
	file, err := sys.FileAt(pathFD, "")
	p.noteFailure(err)
	return file.Device
}
