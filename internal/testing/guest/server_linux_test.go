//go:build guest

package guest_test

import (
	"errors"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
)

func TestMain(m *testing.M) { h.Main(m, fusetest.Program) }

// A server exports /export on the loopback interface of the test's own host.
type server struct {
	t       *testing.T
	version string
}

func eachVersion(t *testing.T, test func(t *testing.T, s server)) {
	t.Helper()
	for _, version := range []string{"3", "4.2"} {
		t.Run("v"+version, func(t *testing.T) {
			h.Run(t, func(t *testing.T) { test(t, serve(t, version)) }, "/etc/netconfig", "/etc/protocols", "/etc/rpc", "/etc/services")
		})
	}
}

func serve(t *testing.T, version string) server {
	t.Helper()
	s := server{t, version}
	h.Build(t, "tmpfs /export", "file /export/share/precious", "dir /export/share/dir/inner", "dir /var/lib/nfs/v4recovery", "dir /run/rpcbind")
	h.Mount(t, "nfsd", "/proc/fs/nfsd", "")
	h.Must(t, errors.Join(
		os.WriteFile("/etc/exports", []byte("/export 127.0.0.1(rw,fsid=0,no_root_squash,no_subtree_check,insecure)\n"), 0o644),
		os.WriteFile("/etc/passwd", []byte("root:x:0:0::/:/bin/sh\n_rpc:x:1:1::/:/bin/sh\n"), 0o644),
		os.WriteFile("/var/lib/nfs/etab", nil, 0o644),
		os.WriteFile("/var/lib/nfs/rmtab", nil, 0o644),
	))
	s.run("rpcbind && exportfs -r && rpc.mountd")
	s.start()
	goroutines := runtime.NumGoroutine()
	t.Cleanup(func() { s.close(goroutines) })
	return s
}

// close parts clients and server in good order. A namespace cannot end while one
// of its hard mounts waits for a server.
func (s server) close(goroutines int) {
	s.start()
	for _, m := range slices.Backward(h.Table(s.t)) {
		if strings.HasPrefix(m.Source, "127.0.0.1:") {
			h.Must(s.t, unix.Unmount(m.Mountpoint, unix.MNT_DETACH))
		}
	}
	h.Eventually(s.t, "the NFS client to finish", func() bool {
		servers, _ := os.ReadFile("/proc/net/nfsfs/servers")
		return strings.Count(string(servers), "\n") <= 1
	})
	// A client leaves that list before it ends its session, which a blocked unmount waits for.
	h.Eventually(s.t, "blocked calls to return", func() bool { return runtime.NumGoroutine() <= goroutines })
	s.kill()
}

func (s server) run(script string) {
	s.t.Helper()
	cmd := exec.Command("sh", "-c", script)
	cmd.Stderr = os.Stderr
	h.Must(s.t, cmd.Run())
}

// start asks for the shortest grace period, as v4_end_grace works only in the first
// network namespace. Until it is over, NFSv4 makes an open wait.
func (s server) start() { s.run("rpc.nfsd --grace-time 10 2 2>/dev/null") }

func (s server) kill() { s.run("rpc.nfsd 0") }

// mount mounts /export/share, hard and with no caching.
func (s server) mount(path string) {
	s.t.Helper()
	source, options := "127.0.0.1:/share", "vers=4.2,clientaddr=127.0.0.1"
	if s.version == "3" {
		source, options = "127.0.0.1:/export/share", "vers=3,nolock,mountproto=tcp"
	}
	h.Mkdir(s.t, path)
	h.Expect(path)
	h.Must(s.t, unix.Mount(source, path, "nfs", 0, options+",addr=127.0.0.1,proto=tcp,hard,actimeo=0"))
}
