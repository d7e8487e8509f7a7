package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// binaryEnv names the built tool. It is set already on a throwaway host and in the guest.
const binaryEnv = "NODERESET"

func TestMain(m *testing.M) {
	defer func() { os.RemoveAll(buildDir) }()
	h.Main(m, fusetest.Program, h.Holder, asHiddenInit)
}

var buildDir string

var build = sync.OnceValue(func() (err error) {
	if os.Getenv(binaryEnv) != "" {
		return nil
	}
	if buildDir, err = os.MkdirTemp("", "nodereset"); err != nil {
		return err
	}
	binary := filepath.Join(buildDir, "nodereset")
	if output, err := exec.Command("go", "build", "-o", binary, ".").CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, output)
	}
	return os.Setenv(binaryEnv, binary)
})

// onHost runs a test on a throwaway host that has the built tool.
func onHost(t *testing.T, test func(t *testing.T), readOnly ...string) {
	t.Helper()
	h.Must(t, build())
	h.Run(t, test, append(readOnly, os.Getenv(binaryEnv))...)
}

// tool is the only way in which tests start it, and refuses the machine itself.
func tool(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	if !h.Inside() {
		t.Fatal("nodereset may only run on a throwaway host")
	}
	return exec.Command(os.Getenv(binaryEnv), args...)
}

func runTool(t *testing.T, wantExit int, args ...string) (stdout, stderr string) {
	t.Helper()
	var out, errOut bytes.Buffer
	cmd := tool(t, args...)
	cmd.Stdout, cmd.Stderr = &out, &errOut
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != wantExit {
		if slices.Contains(args, "--json") {
			out.Reset() // The summary is on standard error too.
		}
		t.Fatalf("%q: %v, want exit status %d\n%s%s", args, err, wantExit, &out, &errOut)
	}
	if name := goName.FindString(out.String() + errOut.String()); name != "" {
		t.Errorf("%q speaks of %s, which is no flag:\n%s%s", args, name, &out, &errOut)
	}
	return out.String(), errOut.String()
}

func runJSON(t *testing.T, wantExit int, args ...string) (r report) {
	t.Helper()
	stdout, _ := runTool(t, wantExit, append(args, "--yes", "--json", "--retry-busy", "0s")...)
	h.Must(t, json.Unmarshal([]byte(stdout), &r))
	return r
}

// tryJSON is runJSON for a run whose exit status is not known.
func tryJSON(t *testing.T, args ...string) (status int, r report) {
	t.Helper()
	cmd := tool(t, slices.Concat(args, []string{"--yes", "--json", "--retry-busy", "0s"})...)
	stdout, _ := cmd.Output()
	h.Must(t, json.Unmarshal(stdout, &r))
	return cmd.ProcessState.ExitCode(), r
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
	}
}

const (
	kubelet = kubeletDir
	volume  = kubelet + "/pods/p/volumes/data"
)

func kubeadmNode(t *testing.T) {
	t.Helper()
	h.Build(t, "file /data/precious", "bind /data "+volume, "tmpfs "+kubelet+"/pods/p/volumes/secret", "rbind /dev "+kubelet+"/plugins/dev",
		"file "+kubelet+"/config.yaml", "file /var/lib/etcd/member/db",
		"file /etc/kubernetes/pki/ca.key", "file /etc/kubernetes/audit.yaml")
	writeManifest(t, etcdDir)
	for _, name := range []string{"admin", "super-admin", "kubelet", "bootstrap-kubelet", "controller-manager", "scheduler"} {
		h.Write(t, "/etc/kubernetes/"+name+".conf")
	}
}

func writeManifest(t *testing.T, dataDir string) {
	t.Helper()
	h.Mkdir(t, filepath.Dir(etcdManifest))
	h.Must(t, os.WriteFile(etcdManifest, fmt.Appendf(nil, kubeadmManifest, dataDir), 0o600))
}

// anyway goes on although the node is in use.
const anyway = "--refuse-in-use=false"

// wantRefusal runs the tool, and then makes a dry run. Both have to refuse and change nothing.
func wantRefusal(t *testing.T, args []string, parts ...string) {
	t.Helper()
	for _, how := range []string{"--yes", "--dry-run"} {
		r := runJSON(t, 3, append(args, how)...)
		if wantText(t, r.Summary, parts...); r.Changed || r.Result != refused || strings.Contains(r.Summary, "clean") {
			t.Errorf("got %+v", r)
		}
	}
}

var kubeadm = []string{"--profile", "kubeadm"}

func wantNothingDeleted(t *testing.T) {
	t.Helper()
	h.WantFiles(t, kubelet+"/config.yaml", "/var/lib/etcd/member/db", "/etc/kubernetes/admin.conf", "/data/precious")
}

func wantUntouched(t *testing.T) {
	t.Helper()
	wantNothingDeleted(t)
	h.WantFiles(t, volume+"/precious")
}

func wantKubeadmReset(t *testing.T) {
	t.Helper()
	for _, dir := range []string{kubelet, "/var/lib/etcd", "/etc/kubernetes/manifests", "/etc/kubernetes/pki"} {
		h.WantEntries(t, dir)
	}
	h.WantEntries(t, "/etc/kubernetes", "audit.yaml", "manifests", "pki")
	h.WantFiles(t, "/data/precious")
}
