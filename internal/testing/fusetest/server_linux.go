package fusetest

import (
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/hosttest"
)

// Program must be given to hosttest.Main by a package that calls Mount.
var Program = hosttest.Program{Name: "fuse", Main: serve}

// A Quirk is a way in which a server misbehaves.
type Quirk string

const (
	// Untyped lists every entry as DT_UNKNOWN.
	Untyped Quirk = "untyped"
	// Skipping lists only a few entries of a directory each time it is opened.
	Skipping Quirk = "skipping"
	// Interrupting fails every other unlink and rmdir with EINTR.
	Interrupting Quirk = "interrupting"
	// Distant takes as long over each lookup as a server on another continent.
	Distant Quirk = "distant"
	// CaseBlind finds a name in any letter case, and gives each spelling of a path its own inode
	// number, as servers that work by path do. The backing names must be in lower case. Such a
	// server can only list and delete, and has no other quirk.
	CaseBlind Quirk = "case-blind"
)

// A Server shows a backing directory at a mount point, with no caching.
type Server struct {
	t    testing.TB
	cmd  *exec.Cmd
	stop func()
}

// Mount serves backing at path, creating both.
func Mount(t testing.TB, backing, path string, quirks ...Quirk) *Server {
	t.Helper()
	hosttest.NeedRoot(t, "/dev/fuse")
	if _, err := os.Stat("/dev/fuse"); err != nil {
		hosttest.Skip(t, err.Error())
	}
	hosttest.Mkdir(t, backing)
	hosttest.Mkdir(t, path)
	hosttest.Expect(path)
	args := []string{backing, path}
	for _, quirk := range quirks {
		args = append(args, string(quirk))
	}
	cmd := Program.Command(t, args...)
	return &Server{t: t, cmd: cmd, stop: hosttest.Start(t, cmd)}
}

// Stall makes every request block until Resume or Kill.
func (s *Server) Stall() {
	s.t.Helper()
	hosttest.Must(s.t, s.cmd.Process.Signal(unix.SIGSTOP))
	var info unix.Siginfo
	hosttest.Must(s.t, unix.Waitid(unix.P_PID, s.cmd.Process.Pid, &info, unix.WSTOPPED, nil))
}

// Resume ends a stall.
func (s *Server) Resume() {
	s.t.Helper()
	hosttest.Must(s.t, s.cmd.Process.Signal(unix.SIGCONT))
}

// HangLookup makes the nth lookup of name from now on hang until release is called.
// The server answers everything else meanwhile.
func (s *Server) HangLookup(name string, nth int) (release func()) {
	s.t.Helper()
	order := s.cmd.Args[1] + hangSuffix + name
	hosttest.Must(s.t, os.WriteFile(order, make([]byte, nth), 0o600))
	return func() { hosttest.Must(s.t, os.Remove(order)) }
}

// HangLookups is HangLookup for every lookup of name.
func (s *Server) HangLookups(name string) (release func()) {
	s.t.Helper()
	order := s.cmd.Args[1] + hangSuffix + name
	hosttest.Mkdir(s.t, order)
	return func() { hosttest.Must(s.t, os.Remove(order)) }
}

// AwaitHang returns once the lookup that HangLookup picked has arrived.
func (s *Server) AwaitHang(name string) {
	s.t.Helper()
	hosttest.Eventually(s.t, "the lookup to hang", func() bool {
		info, err := os.Stat(s.cmd.Args[1] + hangSuffix + name)
		return err == nil && info.Size() == 0
	})
}

// Kill leaves the mount dead: every request fails with ENOTCONN.
func (s *Server) Kill() { s.stop() }

// CountLookups returns a function that says how often name has been looked up since.
func (s *Server) CountLookups(name string) func() int {
	s.t.Helper()
	const never = 1 << 20
	s.HangLookup(name, never)
	return func() int {
		info, err := os.Stat(s.cmd.Args[1] + hangSuffix + name)
		hosttest.Must(s.t, err)
		return never - int(info.Size())
	}
}
