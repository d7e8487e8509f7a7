package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"unicode"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// A terminal runs the tool on a pseudo-terminal.
type terminal struct {
	t      *testing.T
	master *os.File
	cmd    *exec.Cmd
	shown  string
}

func onTerminal(t *testing.T, args ...string) *terminal {
	t.Helper()
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	h.Must(t, err)
	t.Cleanup(func() { master.Close() })
	h.Must(t, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(int(master.Fd()), unix.TIOCGPTN)
	h.Must(t, err)
	tty, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	h.Must(t, err)
	defer tty.Close()
	cmd := tool(t, args...)
	cmd.Env = append(os.Environ(), "TERM=xterm")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = tty, tty, tty
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	h.Must(t, cmd.Start())
	return &terminal{t: t, master: master, cmd: cmd}
}

func (term *terminal) read() bool {
	buffer := make([]byte, 4096)
	n, err := term.master.Read(buffer)
	term.shown += string(buffer[:n])
	return err == nil
}

func (term *terminal) answer(prompt, keys string) {
	term.t.Helper()
	for !strings.Contains(term.shown, prompt) {
		if !term.read() {
			term.t.Fatalf("no %q in %q", prompt, term.shown)
		}
	}
	_, err := term.master.WriteString(keys)
	h.Must(term.t, err)
}

func (term *terminal) wait(wantExit int) string {
	term.t.Helper()
	for term.read() {
	}
	if err := term.cmd.Wait(); term.cmd.ProcessState.ExitCode() != wantExit {
		term.t.Fatalf("%v, want exit status %d:\n%s", err, wantExit, term.shown)
	}
	return term.shown
}

func TestQuestion(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		for _, keys := range []string{"\n", "no\n", "\x04", "\x03"} {
			term := onTerminal(t, "--profile", "kubeadm")
			term.answer("[y/N]", keys)
			wantText(t, term.wait(1), "Empty "+kubelet, "Nothing was changed.")
			wantUntouched(t)
		}
		term := onTerminal(t, "--profile", "kubeadm")
		term.answer("[y/N]", "Y\n")
		wantText(t, term.wait(0), "\r\x1b[Kunmounted ", "The node is clean.")
		wantKubeadmReset(t)
	})
}

func TestCtrlCStopsACommandAndPrintsTheSummary(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		term := onTerminal(t, "--profile", "kubeadm", "--yes", "--try-before-delete", "echo started; sleep 600")
		term.answer("| started", "\x03")
		wantText(t, term.wait(1), "before-delete: interrupted", "deleted 0 entries")
		wantNothingDeleted(t)
	})
}

func TestControlCharactersNeverShowRaw(t *testing.T) {
	onHost(t, func(t *testing.T) {
		const odd, binary = "/x/\x1b[2J\a\n\u009b\x7f\u202e", "/x/\xff\x9b"
		for _, path := range []string{odd, binary} {
			h.Mount(t, "tmpfs", path, "")
			h.Hold(t, path)
		}
		args := []string{"--empty", "/x", anyway, "--yes", "--retry-busy", "20ms", "--before-unmount", "ls -N /x | cat #\x1b"}
		stdout, stderr := runTool(t, 1, append(args, "--json")...)
		shown := strings.NewReplacer("\r\x1b[K", "", "\r\n", "\n").Replace(onTerminal(t, args...).wait(1))
		for _, text := range []string{stdout, stderr, shown} {
			if !utf8.ValidString(text) || strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
				t.Errorf("raw characters in %q", text)
			}
		}
		var r report
		h.Must(t, json.Unmarshal([]byte(stdout), &r))
		if r.Problems[0].Path != odd || r.Problems[1].Path != `"/x/\xff\x9b"` {
			t.Errorf("got %q and %q", r.Problems[0].Path, r.Problems[1].Path)
		}
	})
}
