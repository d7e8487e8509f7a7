package holders

import (
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// procfs reads a view's /proc. A process may end at any moment, so failure reads as empty.
type procfs struct {
	task   *worker.Task
	buffer []byte
	// exhausted is a failure for want of descriptors or memory, which may have hidden a holder.
	exhausted error
}

func (p *procfs) failed(err error) bool {
	if sys.Exhausted(err) {
		p.exhausted = err
	}
	return err != nil
}

func (p *procfs) list(path string) []string {
	fd, err := p.task.View.OpenProc(path, unix.O_RDONLY)
	if p.failed(err) {
		return nil
	}
	dir := os.NewFile(uintptr(fd), path)
	defer dir.Close()
	names, _ := dir.Readdirnames(0)
	return names
}

func (p *procfs) read(path string) string {
	fd, err := p.task.View.OpenProc(path, unix.O_RDONLY)
	if p.failed(err) {
		return ""
	}
	defer sys.Close(fd)
	for p.buffer = p.buffer[:0]; p.task.Err() == nil; p.task.Beat() {
		p.buffer = slices.Grow(p.buffer, os.Getpagesize())
		n, _ := unix.Read(fd, p.buffer[len(p.buffer):cap(p.buffer)])
		if n <= 0 {
			break
		}
		p.buffer = p.buffer[:len(p.buffer)+n]
	}
	return string(p.buffer)
}

func (p *procfs) readlink(path string) string {
	target, _ := p.task.View.ReadProcLink(path)
	return target
}

// mountOf pins where a link leads, which asks that filesystem nothing.
func (p *procfs) mountOf(link string) (uint64, error) {
	pin, err := p.task.View.OpenProc(link, unix.O_PATH)
	if p.failed(err) {
		return 0, err
	}
	defer sys.Close(pin)
	return p.task.View.MountID(pin)
}

func (p *procfs) command(pid int) string {
	return strings.TrimSuffix(p.read(strconv.Itoa(pid)+"/comm"), "\n")
}
