package hosttest

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/teardown/teardown/internal/testing/host"
)

const programEnv = "TEARDOWN_TEST_PROGRAM"

// inside is set once, before any test runs.
var inside bool

// A Program is a helper that tests run as a process of its own with Command.
type Program struct {
	Name string
	Main func(args []string) error
}

// Main is the TestMain of a package that uses Run.
func Main(m *testing.M, programs ...Program) {
	if name, ok := os.LookupEnv(programEnv); ok {
		os.Exit(runProgram(name, programs))
	}
	inside = host.Enter()
	m.Run()
}

func runProgram(name string, programs []Program) int {
	err := fmt.Errorf("no program %q was given to Main", name)
	for _, p := range programs {
		if p.Name == name {
			err = p.Main(os.Args[1:])
		}
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return 0
}

// Command prepares to run p on the test's host.
func (p Program) Command(t testing.TB, args ...string) *exec.Cmd {
	t.Helper()
	requireHost(t)
	cmd := exec.Command("/proc/self/exe", args...)
	cmd.Env = append(os.Environ(), programEnv+"="+p.Name)
	return cmd
}

// Inside reports whether this process is on a throwaway host.
func Inside() bool { return inside }

func requireHost(t testing.TB) {
	t.Helper()
	if !inside {
		t.Fatal("this may only be done inside hosttest.Run")
	}
}

// Run runs test on a new throwaway host, in a new process that runs only the
// test t. Whatever t's function does outside Run therefore happens twice.
// A leaked descriptor, goroutine or mount fails the test, as does a lost mount
// of the host. The machine's paths in readOnly are visible on the host.
func Run(t *testing.T, test func(t *testing.T), readOnly ...string) {
	t.Helper()
	if inside {
		watchForLeaks(t)
		test(t)
		return
	}
	cfg := host.Config{Scratch: t.TempDir(), ReadOnly: readOnly}
	output, err := rerun(t, cfg)
	switch {
	case errors.Is(err, host.ErrUnavailable):
		Skip(t, err.Error())
	case err != nil:
		t.Fatalf("%v\n%s", err, output)
	case strings.Contains(output, "--- SKIP: "):
		Skip(t, output)
	case !strings.Contains(output, "--- PASS: "+t.Name()+" "):
		t.Fatalf("the test did not run on its host:\n%s", output)
	case testing.Verbose():
		t.Log(strings.Join(logLine.FindAllString(output, -1), "\n"))
	}
	if dir := coverDir(); dir != "" {
		_ = os.CopyFS(dir, os.DirFS(cfg.Scratch+"/cover")) // stops at the meta file if it is there already
	}
}

var logLine = regexp.MustCompile(`(?m)\w+\.go:\d+: .*$`)

func rerun(t *testing.T, cfg host.Config) (string, error) {
	var pattern []string
	for _, name := range strings.Split(t.Name(), "/") {
		pattern = append(pattern, "^"+regexp.QuoteMeta(name)+"$")
	}
	args := []string{"-test.v", "-test.run=" + strings.Join(pattern, "/"), fmt.Sprint("-test.short=", testing.Short())}
	if deadline, ok := t.Deadline(); ok {
		// Time out first, so that the stacks shown are the test's.
		args = append(args, fmt.Sprint("-test.timeout=", time.Until(deadline)*9/10))
	}
	env := append(os.Environ(), "GORACE=atexit_sleep_ms=0")
	if coverDir() != "" {
		Must(t, os.Mkdir(cfg.Scratch+"/cover", 0o755))
		args = append(args, "-test.gocoverdir="+host.ScratchDir+"/cover")
		env = append(env, "GOCOVERDIR="+host.ScratchDir+"/cover") // for its Programs
	}
	var output bytes.Buffer
	cmd := exec.Command("/proc/self/exe", args...)
	cmd.Env = env
	cmd.Stdout, cmd.Stderr = &output, &output
	err := host.Exec(cfg, cmd)
	return output.String(), err
}

func coverDir() string { return flag.Lookup("test.gocoverdir").Value.String() }

// Skip skips a test that this machine cannot run. In CI it fails instead.
func Skip(t testing.TB, reason string) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatalf("no test may skip in CI: %s", reason)
	}
	t.Skip(reason)
}

// NeedRoot skips unless the test runs as the machine's own root. Such tests have
// "AsRoot" in their names, so that a run as an ordinary user can leave them out.
func NeedRoot(t testing.TB, what string) {
	t.Helper()
	if !strings.Contains(t.Name(), "AsRoot") {
		t.Fatalf("%s needs root, so the test's name must contain AsRoot", what)
	}
	if InUserNamespace() {
		Skip(t, what+" needs root")
	}
}

// InUserNamespace reports whether the host was made by an ordinary user.
func InUserNamespace() bool {
	uids, _ := os.ReadFile("/proc/self/uid_map")
	return !bytes.Contains(uids, []byte("4294967295"))
}

// Eventually waits for a condition that is about to become true.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	if !await(holds) {
		t.Fatalf("waited in vain for %s", what)
	}
}

func await(holds func() bool) bool {
	for start := time.Now(); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Since(start) > time.Minute/2 {
			return false
		}
	}
	return true
}
