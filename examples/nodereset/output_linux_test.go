package main

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// runInto returns what is printed on standard error.
func runInto(t *testing.T, stdout *os.File, wantExit int, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := tool(t, args...)
	cmd.Stdout, cmd.Stderr = stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != wantExit {
		t.Fatalf("%q: %v, want exit status %d\n%s", args, err, wantExit, &stderr)
	}
	return stderr.String()
}

func TestTimeoutEndsARunWhoseOutputIsNotRead(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		unread, pipe, err := os.Pipe()
		h.Must(t, err)
		defer unread.Close()
		defer pipe.Close()
		size, err := unix.FcntlInt(pipe.Fd(), unix.F_GETPIPE_SZ, 0)
		h.Must(t, err)
		_, err = pipe.Write(make([]byte, size))
		h.Must(t, err)
		wantText(t, runInto(t, pipe, 1, "--profile", "kubeadm", "--yes", "--timeout", "200ms"), "standard output", "blocked", "timed out")
		wantUntouched(t)
	})
}

func TestResultThatCannotBeWrittenIsAFailure(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Mount(t, "tmpfs", "/full", "size=4k")
		h.Write(t, "/full/filler")
		full, err := os.Create("/full/result")
		h.Must(t, err)
		defer full.Close()
		h.Write(t, "/x/f")
		wantText(t, runInto(t, full, 3, "--remove", "/x", "--yes", "--json", "--require", "false"), "no space left")
		wantText(t, runInto(t, full, 1, "--remove", "/x", "--yes", "--json"), "no space left", "The node is clean.")
		wantText(t, runInto(t, full, 1, "--remove", "/x", "--yes"), "no space left", "The node is clean already.")
	})
}

func TestTimeoutEndsALookThroughASymlinkAsRoot(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "file /data/x/f", "link /link /hung/x")
		fusetest.Mount(t, "/data", "/hung").Stall()
		wantText(t, runJSON(t, 1, "--empty", "/link", "--timeout", "2s").Summary, "timed out", "/link: ")
	})
}

func TestHealthyRunReadsAsOne(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		stdout, _ := runTool(t, 0, "--profile", "kubeadm", "--yes")
		if wantText(t, stdout, "spared /dev/pts, "); strings.Contains(stdout, "waiting") || strings.Contains(stdout, "left") {
			t.Errorf("got:\n%s", stdout)
		}
	})
}
