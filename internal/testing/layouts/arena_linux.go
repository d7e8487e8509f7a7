package layouts

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/hosttest"
)

// vault holds a private mount of every filesystem, through which its files can be
// checked whatever has been unmounted.
const vault = "/vault"

// A Real is an arena on the real kernel.
type Real struct {
	t *testing.T
	// Files are those that no teardown of Root may delete.
	Files []string
}

// NewReal mounts an empty arena.
func NewReal(t *testing.T) *Real {
	t.Helper()
	r := &Real{t: t}
	hosttest.Build(t, "tmpfs "+vault, "private "+vault)
	base := r.newFilesystem()
	for _, dir := range Outside {
		r.write(base + strings.TrimPrefix(dir, Arena) + "/precious")
	}
	hosttest.Build(t, "bind "+base+" "+Arena, "file "+Root+"/own")
	return r
}

func (r *Real) newFilesystem() string {
	dir := fmt.Sprint(vault, "/", len(r.Files))
	hosttest.Mount(r.t, "tmpfs", dir, "")
	r.write(dir + "/precious")
	return dir
}

func (r *Real) write(path string) {
	hosttest.Write(r.t, path)
	r.Files = append(r.Files, path)
}

// Apply makes a step, unless it has no mount point to work on or the table has
// grown too large, and reports whether it did.
func (r *Real) Apply(s Step) bool {
	r.t.Helper()
	if len(hosttest.Mounts(r.t, Arena)) > 100 {
		return false
	}
	if flag, ok := map[string]uintptr{"private": unix.MS_PRIVATE, "shared": unix.MS_SHARED, "slave": unix.MS_SLAVE}[s.Verb]; ok {
		return unix.Mount("", s.Target, "", flag, "") == nil
	}
	if s.Verb == "tmpfs" {
		s.Verb, s.Source = "bind", r.newFilesystem()
	}
	build := func() { hosttest.Build(r.t, s.Verb+" "+s.Source+" "+s.Target) }
	if s.FromPeer {
		InClone(r.t, build)
	} else {
		build()
	}
	return true
}

// InClone runs f in a new namespace whose mounts are peers of the host's, and
// ends that namespace before it returns.
func InClone(t *testing.T, f func()) {
	t.Helper()
	home, err := os.Open("/proc/thread-self/ns/mnt")
	hosttest.Must(t, err)
	defer home.Close()
	hosttest.OnOwnThread(t, func() {
		hosttest.Must(t, unix.Setns(int(home.Fd()), unix.CLONE_NEWNS)) // the caller may be in a clone itself
		hosttest.Must(t, unix.Unshare(unix.CLONE_NEWNS))
		f()
		hosttest.Must(t, unix.Setns(int(home.Fd()), unix.CLONE_NEWNS))
	})
}

// Close unmounts the arena.
func (r *Real) Close() {
	r.t.Helper()
	for _, dir := range []string{Arena, vault} {
		hosttest.Must(r.t, unix.Unmount(dir, unix.MNT_DETACH))
	}
}
