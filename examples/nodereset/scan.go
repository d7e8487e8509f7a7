package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.uber.org/multierr"
)

// A scan looks through /proc for the processes that use a scope. It reads only what
// the kernel knows by itself, and never follows a link to a process's files.
type scan struct {
	*scope
	ourNamespace string
	startedIn    map[string]bool // the mount namespaces of nodereset and its ancestors
	views        map[[2]string]view
	mountsByID   map[string]*mounted
	sockets      map[string]map[string]string // for each network namespace
}

// A view is what the processes with one mount namespace and root have in common.
type view struct {
	*table
	use use
}

// findUsers takes the directory in /proc of a thread in the namespace that is reset.
func findUsers(ctx context.Context, ours string, wanted settings) (found users) {
	table, err := readTable(ours, "/")
	own, ownErr := readTable("/proc/self", "/")
	if err != nil || ownErr != nil {
		return users{blind: errors.New("the mount table cannot be read")}
	}
	s := &scan{
		scope: newScope(table, wanted.targets), ourNamespace: readlink(ours + "/ns/mnt"), startedIn: ancestorsNamespaces(),
		views: map[[2]string]view{}, mountsByID: map[string]*mounted{}, sockets: map[string]map[string]string{},
	}
	if len(wanted.profiles) > 0 {
		found.refused = s.refuseOtherKubelets(wanted.keep)
	}
	if !wanted.refuseInUse {
		return found
	}
	found.refused = multierr.Append(found.refused, s.refuseOwnPod(own))
	s.index(table)
	self, hidden := "/proc/"+readlink("/proc/self"), 0
	for _, process := range glob("/proc/[0-9]*") {
		if process == self || ctx.Err() != nil {
			continue
		}
		u, err := s.inspect(process)
		if err != nil { // one that is just ending gives all sorts of errors, but not twice
			u, err = s.inspect(process)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			hidden++
		} else if u.how != "" {
			found.found = append(found.found, u)
		}
	}
	switch found.blind = ctx.Err(); {
	case hidden > 0:
		found.blind = fmt.Errorf("%s may not be inspected", count(hidden, "process", "processes"))
	case table.lookUp("/") == table.top:
		found.blind = errors.New("a chroot hides which filesystem it is on")
	}
	return found
}

func (s *scan) inspect(process string) (u user, err error) {
	thread := liveThread(process)
	namespace, err := os.Readlink(thread + "/ns/mnt")
	if (thread != process || err != nil) && isBlockedRun(process) {
		u.how, err = asBlockedRun, nil
	} else if err == nil {
		u.use, err = s.useBy(thread, namespace)
	}
	if u.how != "" {
		u.pid, _ = strconv.Atoi(path.Base(process))
		u.command, u.owner = strings.TrimSuffix(read(process+"/comm"), "\n"), owner(read(process+"/cgroup"))
		if namespace != s.ourNamespace {
			u.namespace = namespace
		}
	}
	return u, err
}

func (s *scan) useBy(process, namespace string) (use, error) {
	v, err := s.viewOf(process, namespace)
	if err != nil || v.use.how != "" {
		return v.use, err
	}
	for _, each := range pathsUsedBy(process) {
		// A directory that is only emptied stays, and so may a shell in it.
		name := s.file(v.lookUp(each.name), each.name)
		if path.IsAbs(each.name) && name != "" && (each.how != asDirectory || !s.isRoot(name, empty)) {
			return use{name, each.how}, nil
		}
	}
	descriptors, err := os.ReadDir(process + "/fd")
	for _, fd := range descriptors {
		var m *mounted
		p, how := readlink(process+"/fd/"+fd.Name()), "open file"
		if path.IsAbs(p) {
			m = s.mountsByID[field(read(process+"/fdinfo/"+fd.Name()), "mnt_id")]
		} else if strings.HasPrefix(p, "socket:") {
			p, how = s.resolve(s.boundSockets(process)[p]), "socket"
			m = v.lookUp(p)
		}
		if m != nil && within(p, m.point) {
			if name := s.file(m, p); name != "" {
				return use{name, how}, nil
			}
		}
	}
	return use{}, err
}

// liveThread allows for a first thread that has ended before the others, and shows nothing.
func liveThread(process string) string {
	if readlink(process+"/ns/mnt") == "" {
		for _, link := range glob(process + "/task/*/ns/mnt") {
			if readlink(link) != "" {
				return "/proc/" + path.Base(strings.TrimSuffix(link, "/ns/mnt"))
			}
		}
	}
	return process
}

// pathsUsedBy returns all but the open files, as the process's namespace spells them.
func pathsUsedBy(process string) []use {
	uses := []use{{readlink(process + "/root"), "root directory"}, {readlink(process + "/exe"), "program"}}
	for _, thread := range glob(process + "/task/*") {
		uses = append(uses, use{readlink(thread + "/cwd"), asDirectory})
	}
	for line := range strings.Lines(read(process + "/maps")) {
		if _, file, found := strings.Cut(strings.TrimSuffix(line, "\n"), " /"); found {
			uses = append(uses, use{"/" + strings.TrimSuffix(file, " (deleted)"), "mapped file"})
		}
	}
	return slices.Compact(uses)
}

func (s *scan) viewOf(process, namespace string) (view, error) {
	if namespace == s.ourNamespace {
		return view{table: s.ours}, nil
	}
	root, err := os.Readlink(process + "/root")
	v, known := s.views[[2]string{namespace, root}]
	if known || err != nil {
		return v, err
	}
	if v.table, err = readTable(process, root); err != nil {
		return v, err
	}
	// The pod that nodereset runs in has mounts from the kubelet's directory like any other.
	if !s.startedIn[namespace] {
		v.use = s.namespace(v.table, read(process+"/comm") == "kubelet\n")
	}
	s.index(v.table)
	s.views[[2]string{namespace, root}] = v
	return v, nil
}

// index relies on mount IDs being the same throughout the machine.
func (s *scan) index(t *table) {
	for _, m := range t.mounts {
		s.mountsByID[m.id] = m
	}
}

var boundSocket = regexp.MustCompile(`(?m)^\S+:(?: \S+){5} +(\d+) (/.*)$`)

// boundSockets gives the path for a descriptor's link, such as "socket:[123]".
func (s *scan) boundSockets(process string) map[string]string {
	network := readlink(process + "/ns/net")
	if s.sockets[network] == nil {
		s.sockets[network] = map[string]string{}
		for _, line := range boundSocket.FindAllStringSubmatch(read(process+"/net/unix"), -1) {
			s.sockets[network]["socket:["+line[1]+"]"] = line[2]
		}
	}
	return s.sockets[network]
}

func ancestorsNamespaces() map[string]bool {
	namespaces := map[string]bool{}
	for pid := "self"; pid != "" && pid != "0"; pid = field(read("/proc/"+pid+"/status"), "PPid") {
		namespaces[readlink("/proc/"+pid+"/ns/mnt")] = true
	}
	return namespaces
}

// isBlockedRun takes a process that has exited. An unmount that waits for a dead disk has
// left the mount table already, and the thread that is stuck in it is its only trace.
func isBlockedRun(process string) bool {
	if read(process+"/comm") != read("/proc/self/comm") {
		return false
	}
	return slices.ContainsFunc(glob(process+"/task/*/status"), func(status string) bool { return strings.HasPrefix(field(read(status), "State"), "D") })
}

// seesAllProcesses knows the initial PID namespace by its fixed number.
func seesAllProcesses() bool { return readlink("/proc/self/ns/pid") == "pid:[4026531836]" }

// A process may end at any moment, so these treat failure as empty.

func glob(pattern string) []string {
	paths, _ := filepath.Glob(pattern)
	return paths
}

func read(file string) string {
	content, _ := os.ReadFile(file)
	return string(content)
}

func readlink(link string) string {
	target, _ := os.Readlink(link)
	return strings.TrimSuffix(target, " (deleted)")
}

func field(text, key string) string {
	_, rest, _ := strings.Cut(text, "\n"+key+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	return value
}
