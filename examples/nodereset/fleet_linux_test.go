//go:build fleet

package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// workers is more than Ansible runs at once by default.
const workers = 6

// addNode starts a mount namespace with a kubelet directory of its own.
func addNode(t *testing.T, name, extra string) (namespace, inventory string) {
	t.Helper()
	namespace, _ = h.Namespace(t, "mount --make-rprivate /; mount -t tmpfs "+name+" /var/lib; mkdir -p "+volume+
		"; mkdir /data/"+name+"; cp /data/precious /data/"+name+"; mount --bind /data/"+name+" "+volume+"; echo "+name+" >/var/lib/name; "+extra)
	return namespace, fmt.Sprintf("%s ansible_connection=local ansible_python_interpreter='/usr/bin/nsenter --mount=%s /usr/bin/python3'", name, namespace)
}

// Each worker waits for all the others to begin. Each controller logs its start and end.
const groupVars = `
[workers:vars]
nodereset_args=["--profile", "kubeadm", "--before-unmount", "cat /var/lib/name >>/begun; until [ $(wc -l </begun) = %d ]; do sleep 0.1; done"]
[controllers:vars]
nodereset_args=["--profile", "kubeadm", "--before-unmount", "cat /var/lib/name >>/order; sleep 1", "--before-delete", "cat /var/lib/name >>/order", "--try-before-delete", "exit 7"]
[all:vars]
nodereset_path=%s
`

func withPlaybook(t *testing.T, test func(t *testing.T)) {
	t.Helper()
	if !h.Inside() {
		dir, err := filepath.Abs("ansible")
		h.Must(t, err)
		t.Setenv("PLAYBOOK_DIR", dir)
	}
	onHost(t, test, os.Getenv("PLAYBOOK_DIR"))
}

func TestPlaybook(t *testing.T) {
	withPlaybook(t, func(t *testing.T) {
		h.Write(t, "/data/precious")
		nodes, inventory := map[string]string{}, []string{"[workers]"}
		add := func(name, extra, vars string) {
			namespace, line := addNode(t, name, extra)
			nodes[name], inventory = namespace, append(inventory, line+" "+vars)
		}
		for i := range workers - 1 {
			add(fmt.Sprint("w", i), "", "reset=true")
		}
		add("busy", "cd "+volume, "reset=true")
		add("unmarked", "", "")
		add("marked-false", "", "reset=false")
		inventory = append(inventory, "[controllers]", "gone ansible_host=127.0.0.1 ansible_port=1 reset=true")
		add("c1", "", "reset=true")
		add("spare", "", "")
		add("c2", "", "reset=true")
		h.Must(t, os.WriteFile("/inventory", []byte(strings.Join(inventory, "\n")+fmt.Sprintf(groupVars, workers, os.Getenv(binaryEnv))), 0o644))

		output, err := playbook("--check")
		if err != nil {
			t.Fatalf("--check: %v\n%s", err, output)
		}
		wantText(t, output, "changed: [w0]", "changed: [c2]", `"Empty `+kubelet+`"`, "unmount pods/p/volumes/data")
		h.WantGone(t, "/begun", "/order")
		output, err = playbook()
		checkFleet(t, nodes, output, err)
	})
}

func writeInventory(t *testing.T, lines ...string) {
	t.Helper()
	lines = append(lines, "[all:vars]", `nodereset_args=["--profile", "kubeadm"]`, "nodereset_path="+os.Getenv(binaryEnv))
	h.Must(t, os.WriteFile("/inventory", []byte(strings.Join(lines, "\n")), 0o644))
}

func TestPlaybookSparesTheControllersIfEveryWorkerFails(t *testing.T) {
	withPlaybook(t, func(t *testing.T) {
		h.Write(t, "/data/precious")
		_, busy := addNode(t, "busy", "cd "+volume)
		namespace, controller := addNode(t, "c1", "")
		writeInventory(t, "[workers]", busy+" reset=true", "unmarked", "gone ansible_host=127.0.0.1 ansible_port=1 reset=true", "[controllers]", controller+" reset=true")
		if output, err := playbook(); err == nil || !strings.Contains(output, "No worker was reset") {
			t.Errorf("got %v:\n%s", err, output)
		}
		h.In(t, namespace, func() { h.WantFiles(t, volume+"/precious") })
	})
}

func TestPlaybookPassesArgumentsAsTyped(t *testing.T) {
	withPlaybook(t, func(t *testing.T) {
		const text = "$HOME ${PATH} ~ `id` \"a  b\" \\n chdir=/ {x\n#"
		h.Write(t, "/data/precious")
		_, controller := addNode(t, "c1", "")
		writeInventory(t, "[controllers]", controller+" reset=true")
		vars, err := json.Marshal(map[string][]string{"nodereset_args": {"--profile", "kubeadm", "--before-unmount", "printf %s '" + text + "' >/typed"}})
		h.Must(t, err)
		h.Must(t, os.WriteFile("/vars.json", vars, 0o644))
		if output, err := playbook("-e", "@/vars.json"); err != nil || read("/typed") != text {
			t.Errorf("got %v and %q:\n%s", err, read("/typed"), output)
		}
	})
}

func TestPlaybookReportsNoChangeForACleanHost(t *testing.T) {
	withPlaybook(t, func(t *testing.T) {
		h.Write(t, "/data/precious")
		_, controller := addNode(t, "c1", "umount "+volume+"; rm -r "+kubelet)
		writeInventory(t, "[controllers]", controller+" reset=true")
		if output, err := playbook("--check"); err != nil || !strings.Contains(output, "changed=0") || !strings.Contains(output, "clean already") {
			t.Errorf("got %v:\n%s", err, output)
		}
	})
}

func TestPlaybookShowsANodesTextAsText(t *testing.T) {
	withPlaybook(t, func(t *testing.T) {
		h.Build(t, "file /data/precious")
		_, controller := addNode(t, "c1", "mkdir '"+kubelet+"/{{ 6 * 7 }}'; cd "+kubelet+"/{*")
		writeInventory(t, "[controllers]", controller+" reset=true")
		output, err := playbook("--check")
		if _, failure, _ := strings.Cut(output, "fatal: "); err == nil || !strings.Contains(failure, "{{ 6 * 7 }}") || strings.Contains(output, "kubelet/42") {
			t.Errorf("got %v:\n%s", err, output)
		}
	})
}

func TestPlaybookExampleHasTheTestedRecipe(t *testing.T) {
	var inventory struct {
		All struct {
			Vars struct {
				Args []string `yaml:"nodereset_args"`
			}
		}
	}
	h.Must(t, yaml.Unmarshal([]byte(read("ansible/inventory.example.yml")), &inventory))
	s, err := parseFlags(inventory.All.Vars.Args)
	h.Must(t, err)
	_, recipe, _ := strings.Cut(read("../../docs/nodereset.md"), "nodereset --profile k0s")
	recipe, _, _ = strings.Cut(recipe, "```")
	for _, c := range s.beforeUnmount {
		wantText(t, recipe, "'"+c.script+"'")
	}
	if len(s.beforeUnmount) != strings.Count(recipe, "before-unmount") {
		t.Errorf("got %v", s.beforeUnmount)
	}
}

func playbook(args ...string) (string, error) {
	cmd := exec.Command("/usr/bin/ansible-playbook", append(args, "-i", "/inventory", "reset.yml")...)
	cmd.Dir = os.Getenv("PLAYBOOK_DIR")
	cmd.Env = []string{"PATH=/usr/bin:/bin", "HOME=/root", "LC_ALL=C.UTF-8"}
	output, err := cmd.CombinedOutput()
	return string(output), err
}

func checkFleet(t *testing.T, nodes map[string]string, output string, err error) {
	t.Helper()
	wantText(t, output, "WARNING: gone is unreachable", "The node is not reset.", "in use by PID", `failed: exit status 7"`)
	if failed := regexp.MustCompile(`(?m)^(\S+) +:.* failed=[1-9]`).FindAllStringSubmatch(output, -1); err == nil || len(failed) != 1 || failed[0][1] != "busy" {
		t.Errorf("got %v, want only the busy node to fail:\n%s", err, output)
	}
	if order, _ := os.ReadFile("/order"); string(order) != "c1\nc1\nc2\nc2\n" {
		t.Errorf("the controllers went in the order %q", order)
	}
	for name, namespace := range nodes {
		h.In(t, namespace, func() {
			if name[0] == 'w' || name[0] == 'c' {
				h.WantEntries(t, kubelet)
			} else {
				h.WantFiles(t, volume+"/precious")
			}
		})
	}
	h.WantFiles(t, "/data/precious")
}
