package kubemount_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	mountutils "k8s.io/mount-utils"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount/kubemount"
)

// A script is a hand-written fake and a strict mock in one: it notes each call, and those
// that it does not know panic on the nil Interface.
type script struct {
	mountutils.Interface
	layers               int
	skipsCheck           bool
	checkErr, unmountErr error
	calls                []string
}

func (s *script) CanSafelySkipMountPointCheck() bool {
	s.calls = append(s.calls, "CanSafelySkipMountPointCheck")
	return s.skipsCheck
}

func (s *script) IsLikelyNotMountPoint(path string) (bool, error) {
	s.calls = append(s.calls, "IsLikelyNotMountPoint "+path)
	return s.layers == 0, s.checkErr
}

func (s *script) IsMountPoint(path string) (bool, error) {
	s.calls = append(s.calls, "IsMountPoint "+path)
	return s.layers > 0, s.checkErr
}

func (s *script) Unmount(path string) error { return s.unmount("Unmount " + path) }

func (s *script) UnmountWithForce(path string, timeout time.Duration) error {
	return s.unmount(fmt.Sprint("UnmountWithForce ", path, timeout))
}

func (s *script) unmount(call string) error {
	if s.calls = append(s.calls, call); s.unmountErr == nil {
		s.layers = max(s.layers-1, 0)
	}
	return s.unmountErr
}

// A library is the pair of functions that a driver calls.
type library struct {
	plain     func(string, mountutils.Interface, bool) error
	withForce func(string, mountutils.MounterForceUnmounter, bool, time.Duration) error
}

var (
	theirs = library{mountutils.CleanupMountPoint, mountutils.CleanupMountWithForce}
	ours   = library{kubemount.CleanupMountPoint, kubemount.CleanupMountWithForce}
)

var shapes = map[string]func(path string) error{
	"missing":   func(string) error { return nil },
	"directory": func(path string) error { return os.Mkdir(path, 0o755) },
	"file":      func(path string) error { return os.WriteFile(path, nil, 0o644) },
	"not empty": func(path string) error { return os.MkdirAll(path+"/data", 0o755) },
	"link": func(path string) error {
		return errors.Join(os.Mkdir(path+".real", 0o755), os.Symlink(path+".real", path))
	},
	"dangling": func(path string) error { return os.Symlink("nowhere", path) },
	"loop":     func(path string) error { return os.Symlink(path, path) },
}

// wantSame runs a driver's test against both libraries, on each shape of path, and compares
// all that such a test could assert.
func wantSame(t *testing.T, name string, test func(l library, path string) (seen string, err error)) {
	t.Helper()
	for shape, build := range shapes {
		var results []string
		for _, l := range []library{theirs, ours} {
			dir, err := filepath.EvalSymlinks(t.TempDir())
			h.Must(t, errors.Join(err, build(dir+"/target")))
			seen, err := test(l, dir+"/target")
			left, _ := os.ReadDir(dir)
			results = append(results, strings.ReplaceAll(fmt.Sprintf("%s: %T %v; left %v", seen, err, err, left), dir, ""))
		}
		if results[0] != results[1] {
			t.Errorf("%s, %s:\nmount-utils %s\nkubemount   %s", name, shape, results[0], results[1])
		}
	}
}

func TestDriversOwnFakeSeesNoDifference(t *testing.T) {
	failure := errors.New("scripted")
	for _, s := range []script{
		{}, {layers: 1}, {layers: 2}, {skipsCheck: true}, {layers: 1, skipsCheck: true}, {layers: 1, skipsCheck: true, unmountErr: failure},
		{layers: 1, unmountErr: failure}, {layers: 1, unmountErr: syscall.EBUSY}, {checkErr: failure}, {checkErr: fs.ErrNotExist}, {checkErr: syscall.ESTALE},
	} {
		for _, extensive := range []bool{false, true} {
			for way, call := range map[string]func(library, string, *script) error{
				"bare": func(l library, path string, s *script) error { return l.plain(path, s, extensive) },
				"wrapped": func(l library, path string, s *script) error {
					return l.plain(path, &mountutils.SafeFormatAndMount{Interface: s}, extensive)
				},
				"with force": func(l library, path string, s *script) error {
					return l.withForce(path, s, extensive, time.Millisecond)
				},
			} {
				wantSame(t, fmt.Sprintf("%s %+v", way, s), func(l library, path string) (string, error) {
					fake := s
					err := call(l, path, &fake)
					return fmt.Sprint(fake.calls), err
				})
			}
		}
	}
}

func TestFakeMounterSeesNoDifference(t *testing.T) {
	failure := errors.New("scripted")
	for name, prepare := range map[string]func(fake *mountutils.FakeMounter, path string){
		"mounted":         func(*mountutils.FakeMounter, string) {},
		"not mounted":     func(fake *mountutils.FakeMounter, _ string) { fake.MountPoints = nil },
		"skips the check": func(fake *mountutils.FakeMounter, _ string) { fake.WithSkipMountPointCheck() },
		"UnmountFunc":     func(fake *mountutils.FakeMounter, _ string) { fake.UnmountFunc = func(string) error { return failure } },
		"MountCheckErrors": func(fake *mountutils.FakeMounter, path string) {
			fake.MountCheckErrors = map[string]error{path: failure}
		},
	} {
		for _, wrapped := range []bool{false, true} {
			wantSame(t, name, func(l library, path string) (string, error) {
				fake, _ := fakeWith("/proc", path, path+".real", path+"/inside")
				prepare(fake, path)
				mounter := mountutils.Interface(fake)
				if wrapped {
					mounter = &mountutils.SafeFormatAndMount{Interface: fake}
				}
				err := l.plain(path, mounter, wrapped)
				return fmt.Sprint(fake.GetLog(), fake.MountPoints), err
			})
		}
	}
}

func TestCleanupWithoutAMounter(t *testing.T) {
	dir := t.TempDir()
	h.Must(t, errors.Join(kubemount.CleanupMountPoint(dir+"/missing", nil, false), kubemount.CleanupMountPoint("", nil, false)))
	h.WantError(t, kubemount.CleanupMountPoint(dir, &mountutils.SafeFormatAndMount{}, false), fs.ErrInvalid)
	h.WantError(t, kubemount.CleanupMountWithForce(dir, nil, false, time.Second), fs.ErrInvalid)
}
