package hosttest

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/host"
	"github.com/teardown/teardown/mount"
)

// Build makes a layout from lines such as these, creating what they need:
//
//	dir /a/b            file /a/f          link /a/l TARGET
//	tmpfs /a            bind /src /a       rbind /src /a
//	private /a          shared /a          slave /a
//
// A file holds its own path, which WantFiles checks.
func Build(t testing.TB, lines ...string) {
	t.Helper()
	for _, line := range lines {
		words := strings.Fields(line)
		switch path := words[1]; words[0] {
		case "dir":
			Mkdir(t, path)
		case "file":
			Write(t, path)
		case "link":
			Mkdir(t, filepath.Dir(path))
			Must(t, os.Symlink(words[2], path))
		case "tmpfs":
			Mount(t, "tmpfs", path, "")
		case "bind":
			Bind(t, path, words[2], 0)
		case "rbind":
			Bind(t, path, words[2], unix.MS_REC)
		case "private":
			Must(t, unix.Mount("", path, "", unix.MS_PRIVATE, ""))
		case "shared":
			Must(t, unix.Mount("", path, "", unix.MS_SHARED, ""))
		case "slave":
			Must(t, unix.Mount("", path, "", unix.MS_SLAVE, ""))
		default:
			t.Fatalf("unknown layout line %q", line)
		}
	}
}

// Mkdir makes a directory and its parents.
func Mkdir(t testing.TB, path string) {
	t.Helper()
	requireHost(t)
	Must(t, os.MkdirAll(path, 0o755))
}

// Write makes a file that holds its own path.
func Write(t testing.TB, path string) {
	t.Helper()
	Mkdir(t, filepath.Dir(path))
	Must(t, os.WriteFile(path, []byte(path), 0o644))
}

// Mount mounts a new filesystem.
func Mount(t testing.TB, fstype, path, options string) {
	t.Helper()
	Mkdir(t, path)
	Expect(path)
	if err := unix.Mount(fstype, path, fstype, 0, options); err != nil {
		t.Fatalf("mount %s on %q: %v", fstype, path, err)
	}
}

// Bind binds source, which is made a directory if it is missing, on target.
func Bind(t testing.TB, source, target string, flags uintptr) {
	t.Helper()
	requireHost(t)
	if _, err := os.Stat(source); err != nil {
		Mkdir(t, source)
	}
	Must(t, host.MakeMountPoint(source, target))
	Expect(source, target)
	if err := unix.Mount(source, target, "", unix.MS_BIND|flags, ""); err != nil {
		t.Fatalf("bind %q on %q: %v", source, target, err)
	}
}

// Replace unmounts the top mount at path, and calls mount for one that takes its ID. That
// is the lowest free one, so the lower ones are used up first. Other processes on the
// machine can get in the way: the result says whether the ID is the same.
func Replace(t testing.TB, path string, mount func()) (sameID bool) {
	t.Helper()
	const fillers = "/fillers"
	Build(t, "tmpfs "+fillers, "private "+fillers)
	defer func() { Must(t, unix.Unmount(fillers, unix.MNT_DETACH)) }()
	want := MountID(path)
	for n := 0; MountID(fillers) < want && n < 500; n++ {
		Build(t, "tmpfs "+fillers)
		defer func() { Must(t, unix.Unmount(fillers, 0)) }()
	}
	if unix.Unmount(path, 0) != nil {
		return false
	}
	mount()
	return MountID(path) == want
}

// MountID returns the mountinfo ID of the mount that path is on, or 0.
func MountID(path string) (id uint64) {
	pin, err := unix.Open(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0
	}
	defer unix.Close(pin)
	info, _ := os.ReadFile("/proc/self/fdinfo/" + strconv.Itoa(pin))
	_, rest, _ := strings.Cut(string(info), "mnt_id:")
	_, _ = fmt.Sscan(rest, &id)
	return id
}

// MountImage mounts a new filesystem that lies on a loop device.
func MountImage(t testing.TB, fstype, path string, mkfsFlags ...string) {
	t.Helper()
	NeedRoot(t, "a disk image")
	const image = host.ScratchDir + "/image"
	Must(t, errors.Join(os.WriteFile(image, nil, 0o600), os.Truncate(image, 320<<20)))
	RunProgram(t, "mkfs."+fstype, append(mkfsFlags, "-q", image)...)
	device, _ := Loop(t, image)
	Mkdir(t, path)
	Expect(path)
	if err := unix.Mount(device, path, fstype, 0, ""); errors.Is(err, unix.ENODEV) {
		Skip(t, "the kernel has no "+fstype)
	} else {
		Must(t, err)
	}
}

// Hold keeps path open, and so its mount busy, until release is called or the test ends.
func Hold(t testing.TB, path string) (release func()) {
	t.Helper()
	file, err := os.Open(path)
	Must(t, err)
	release = func() { file.Close() }
	t.Cleanup(release)
	return release
}

// WantBusy returns the failure to unmount root, which must be about path alone. It tries
// again if the scan for holders ran out of time, as it can on a slow machine.
func WantBusy(t testing.TB, root, path string) (failure *mount.Error) {
	t.Helper()
	Eventually(t, "a scan to finish", func() bool {
		failure = WantFailures(t, mount.UnmountTree(t.Context(), root, mount.RetryBusy(0)), path)[0]
		return !strings.Contains(failure.Error(), "time ran out")
	})
	return failure
}

// Table reads the calling thread's mounts without the code under test. Its parser takes no line
// over 64 KiB, so a longer mount point loses its last elements.
func Table(t testing.TB) []*mountinfo.Info {
	t.Helper()
	text, err := os.ReadFile("/proc/thread-self/mountinfo")
	Must(t, err)
	var shortened strings.Builder
	for line := range strings.Lines(string(text)) {
		if len(line) >= bufio.MaxScanTokenSize {
			point := strings.Fields(line)[4]
			line = strings.Replace(line, point, filepath.Dir(point[:bufio.MaxScanTokenSize/2]), 1)
		}
		shortened.WriteString(line)
	}
	table, err := mountinfo.GetMountsFromReader(strings.NewReader(shortened.String()), nil)
	Must(t, err)
	return table
}

// Mounts returns the mount points at or below dir, sorted, one for each layer.
func Mounts(t testing.TB, dir string) []string {
	t.Helper()
	var paths []string
	for _, m := range Table(t) {
		if within(m.Mountpoint, dir) {
			paths = append(paths, m.Mountpoint)
		}
	}
	slices.Sort(paths)
	return paths
}

// WantMounts checks that exactly these mounts are at or below dir.
func WantMounts(t testing.TB, dir string, want ...string) {
	t.Helper()
	if got := Mounts(t, dir); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		t.Errorf("mounts under %q: got %q, want %q", dir, got, want)
	}
}

// WantFiles checks that files made by Write are whole.
func WantFiles(t testing.TB, paths ...string) {
	t.Helper()
	for _, path := range paths {
		content, err := os.ReadFile(path)
		if err != nil || filepath.Base(string(content)) != filepath.Base(path) {
			t.Errorf("file %q is lost or changed: %q, %v", path, content, err)
		}
	}
}

// WantGone checks that the paths do not exist.
func WantGone(t testing.TB, paths ...string) {
	t.Helper()
	for _, path := range paths {
		if _, err := os.Lstat(path); !os.IsNotExist(err) {
			t.Errorf("%q should be gone: lstat gives %v", path, err)
		}
	}
}

// WantEntries checks that dir holds exactly these names.
func WantEntries(t testing.TB, dir string, want ...string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	Must(t, err)
	var got []string
	for _, entry := range entries {
		got = append(got, entry.Name())
	}
	if !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		t.Errorf("entries of %q: got %q, want %q", dir, got, want)
	}
}

// WantClaimed returns the failure to wait for a device that is not released. It waits longer if
// the scan for holders ran out of time, as it can on a slow machine.
func WantClaimed(t testing.TB, device string) *mount.Error {
	t.Helper()
	for wait := 300 * time.Millisecond; ; wait *= 2 {
		err := mount.WaitReleased(Deadline(t, wait), device)
		tooSlow := err != nil && (!errors.Is(err, unix.EBUSY) || strings.Contains(err.Error(), "time ran out"))
		if !tooSlow || wait > 10*time.Second {
			WantError(t, err, unix.EBUSY, context.DeadlineExceeded)
			return WantFailures(t, err, device)[0]
		}
	}
}
