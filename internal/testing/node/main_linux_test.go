//go:build node

package node

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// These tests reset the machine that they run on.
func TestMain(m *testing.M) {
	if booted, _ := os.ReadFile("/proc/cmdline"); !strings.Contains(string(booted), " NODE_TEST=") {
		fmt.Fprintln(os.Stderr, "these tests run only in the guest of internal/testing/node/run")
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// step runs a case that the later ones build on.
func step(t *testing.T, name string, run func(*testing.T)) {
	t.Helper()
	if !t.Run(name, run) {
		logs, _ := try(t, "journalctl --no-pager --lines 60 --output cat | cut -c -400; tail /var/log/pods/*/*/*.log")
		t.Fatalf("the node's logs:\n%s", logs)
	}
}

// try runs a script, and returns all that it printed and its exit status.
func try(t *testing.T, script string) (output string, status int) {
	t.Helper()
	cmd := exec.Command("sh", "-ec", script)
	printed, err := cmd.CombinedOutput()
	if exit := new(exec.ExitError); !errors.As(err, &exit) {
		h.Must(t, err)
	}
	return string(printed), cmd.ProcessState.ExitCode()
}

// sh runs a script that must succeed.
func sh(t *testing.T, script string) string {
	t.Helper()
	output, status := try(t, script)
	if status != 0 {
		t.Fatalf("%s\nexited with %d:\n%s", script, status, output)
	}
	return output
}

// await allows 5 minutes by the guest's clock, by which the pods start in 5 seconds.
func await(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(5 * time.Minute); !holds(); time.Sleep(200 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	h.Must(t, err)
	return string(text)
}

func write(t *testing.T, path, text string) {
	t.Helper()
	h.Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	h.Must(t, os.WriteFile(path, []byte(text), 0o644))
}

func glob(t *testing.T, patterns ...string) (paths []string) {
	t.Helper()
	for _, pattern := range patterns {
		matches, err := filepath.Glob(pattern)
		h.Must(t, err)
		paths = append(paths, matches...)
	}
	return paths
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}
