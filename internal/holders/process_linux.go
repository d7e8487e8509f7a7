package holders

import (
	"bufio"
	"io"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
)

type process struct {
	*scan
	dir    string
	holder Holder
}

func (s *scan) processes() error {
	ours := "mnt:[" + strconv.FormatUint(s.task.View.ID.Namespace, 10) + "]"
	var processes []process
	for _, name := range s.list(".") {
		if pid, err := strconv.Atoi(name); err == nil && s.task.Err() == nil {
			p := process{s, name, Holder{PID: pid, Command: strings.TrimSuffix(s.read(name+"/comm"), "\n")}}
			if namespace := s.readlink(name + "/ns/mnt"); namespace != ours && namespace != "" {
				p.holder.Namespace = namespace
				s.addNamespace(name, namespace)
			}
			processes = append(processes, p)
		}
	}
	// Mappings come last: reading them waits for a process that is stuck in a page fault.
	for _, look := range []func(process){process.directories, process.openFiles, process.mappings} {
		for _, p := range processes {
			if err := s.task.Err(); err != nil {
				return err
			}
			look(p)
			s.task.Beat()
		}
	}
	return nil
}

func (p process) blame(mountID uint64, how string) {
	for _, m := range p.suspects[mountID] {
		h := p.holder
		h.How, h.Namespace = how, m.namespace
		p.found.add(m.busy, h)
	}
}

func (p process) directories() {
	p.link("cwd", "working directory")
	p.link("root", "root directory")
}

// link pins where a link leads, which asks that filesystem nothing.
func (p process) link(name, how string) {
	pin, err := p.task.View.OpenProc(p.dir+"/"+name, unix.O_PATH)
	if err != nil {
		p.holder.How = how
		p.blameByPath(p.readlink(p.dir+"/"+name), p.holder) // a stale NFS directory
		return
	}
	defer sys.Close(pin)
	if id, err := p.task.View.MountID(pin); err == nil {
		p.blame(id, how)
	}
}

func (p process) openFiles() {
	for _, fd := range p.list(p.dir + "/fdinfo") {
		if p.task.Err() != nil {
			return
		}
		if info, err := p.task.View.OpenProc(p.dir+"/fdinfo/"+fd, unix.O_RDONLY); err == nil {
			if id, _ := sys.ReadMountID(info); id != 0 {
				p.blame(id, "open file")
			}
			sys.Close(info)
		}
	}
}

func (p process) mappings() {
	p.holder.How = "mapping"
	p.withFile(p.dir+"/maps", func(maps *os.File) {
		previous := ""
		for lines := bufio.NewScanner(maps); lines.Scan(); {
			if _, path, found := strings.Cut(lines.Text(), " /"); found && path != previous {
				previous = path
				p.blameByPath("/"+strings.ReplaceAll(path, `\012`, "\n"), p.holder)
			}
		}
	})
}

// A process may end at any moment, so the helpers below treat failure as empty.

func (s *scan) withFile(path string, use func(*os.File)) {
	if fd, err := s.task.View.OpenProc(path, unix.O_RDONLY); err == nil {
		file := os.NewFile(uintptr(fd), path)
		defer file.Close()
		use(file)
	}
}

func (s *scan) list(path string) (names []string) {
	s.withFile(path, func(dir *os.File) { names, _ = dir.Readdirnames(0) })
	return names
}

func (s *scan) read(path string) string {
	var content []byte
	s.withFile(path, func(file *os.File) { content, _ = io.ReadAll(file) })
	return string(content)
}

func (s *scan) readlink(path string) (target string) {
	s.withFile(".", func(proc *os.File) { target, _ = sys.Readlink(int(proc.Fd()), path) })
	return target
}
