package cleanup_test

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"go.uber.org/multierr"
	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// removeProgram prints how many failures a removal had.
var removeProgram = h.Program{Name: "remove", Main: func(args []string) error {
	var opts []cleanup.Option
	if slices.Contains(args, "unlock") {
		opts = append(opts, cleanup.Unlock())
	}
	err := cleanup.SafeRemoveAll(context.Background(), args[0], opts...)
	fmt.Print(len(multierr.Errors(err)), " ", err)
	return nil
}}

func removeUnprivileged(t *testing.T, wantFailures int, args ...string) (output string) {
	t.Helper()
	h.OnOwnThread(t, func() {
		h.DropCapabilities(t)
		printed, err := removeProgram.Command(t, args...).CombinedOutput()
		if output = string(printed); !strings.HasPrefix(output, fmt.Sprint(wantFailures, " ")) {
			t.Errorf("got %s, %v, want %d failures", output, err, wantFailures)
		}
	})
	return output
}

func wantMode(t *testing.T, path string, want os.FileMode) {
	t.Helper()
	if info, err := os.Stat(path); err != nil || info.Mode().Perm() != want {
		t.Errorf("%s: got %v, %v, want mode %v", path, info.Mode(), err, want)
	}
}

func TestReadOnlyDirectories(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /r/ro/f", "file /r/closed/d/f", "file /r/listable/f", "file /r/free/f", "dir /r/empty",
			"file /data/precious", "bind /data /r/v")
		modes := map[string]os.FileMode{"/r/ro": 0o555, "/r/closed": 0, "/r/listable": 0o444, "/r/empty": 0, "/data": 0o500}
		for path, mode := range modes {
			h.Must(t, os.Chmod(path, mode))
		}
		if output := removeUnprivileged(t, 3, "/r"); !strings.Contains(output, "pass Unlock") {
			t.Errorf("no hint in %s", output)
		}
		h.WantEntries(t, "/r", "closed", "listable", "ro", "v")
		wantMode(t, "/r/ro", 0o555)

		removeUnprivileged(t, 1, "/r", "unlock")
		h.WantEntries(t, "/r", "v")
		wantMode(t, "/data", 0o500)
	})
}

func TestUnlockLeavesTheRootsParentAlone(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /p/r/f")
		h.Must(t, os.Chmod("/p", 0o555))
		removeUnprivileged(t, 1, "/p/r", "unlock")
		h.WantEntries(t, "/p/r")
		wantMode(t, "/p", 0o555)
	})
}

const immutable, appendOnly = 0x10, 0x20

func lockFlags(t *testing.T, path string, add uint32) uint32 {
	t.Helper()
	file, err := os.Open(path)
	h.Must(t, err)
	defer file.Close()
	flags, err := unix.IoctlGetUint32(int(file.Fd()), unix.FS_IOC_GETFLAGS)
	h.Must(t, err)
	h.Must(t, unix.IoctlSetPointerInt(int(file.Fd()), unix.FS_IOC_SETFLAGS, int(flags|add)))
	return flags & (immutable | appendOnly)
}

func TestImmutableEntriesAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.MountImage(t, "ext4", "/d")
		h.Build(t, "file /d/r/file", "file /d/r/log", "file /d/r/dir/f", "file /d/linked", "file /d/bound", "bind /d/bound /d/r/locked/bound")
		h.Must(t, os.Link("/d/linked", "/d/r/linked"))
		for _, path := range []string{"/d/r/file", "/d/r/dir", "/d/linked", "/d/bound", "/d/r/locked"} {
			lockFlags(t, path, immutable)
		}
		lockFlags(t, "/d/r/log", appendOnly)
		locked := cleanup.SafeRemoveAll(t.Context(), "/d/r")
		h.WantFailures(t, locked, "/d/r/file", "/d/r/dir/f", "/d/r/linked", "/d/r/locked/bound")
		h.WantText(t, locked, "it is immutable or append-only (2 paths fail this way)")

		var unlocked []string
		err := cleanup.SafeRemoveAll(t.Context(), "/d/r", cleanup.Unlock(), cleanup.OnEvent(func(e cleanup.Event) {
			if e.Kind == cleanup.Unlocked {
				unlocked = append(unlocked, e.Path)
			}
		}))
		h.WantFailures(t, err, "/d/r/linked", "/d/r/locked/bound")
		if slices.Sort(unlocked); !slices.Equal(unlocked, []string{"/d/r/dir", "/d/r/file", "/d/r/locked", "/d/r/log"}) {
			t.Errorf("unlocked %q", unlocked)
		}
		if lockFlags(t, "/d/linked", 0) != immutable || lockFlags(t, "/d/bound", 0) != immutable {
			t.Error("a file outside the tree was unlocked")
		}
	})
}
