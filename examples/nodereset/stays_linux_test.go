package main

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
)

// wantStaying checks that the report warns of exactly these paths, and does not just say clean.
func wantStaying(t *testing.T, r report, paths ...string) {
	t.Helper()
	var got []string
	for _, warning := range r.Warnings {
		p, _, _ := strings.Cut(warning, " stays: ")
		got = append(got, p)
	}
	if slices.Sort(got); !slices.Equal(got, paths) || strings.Contains(r.Summary, "is clean.") || strings.Contains(r.Summary, "clean already") {
		t.Errorf("want %q to be named:\n%s", paths, r.Summary)
	}
}

func writeText(t *testing.T, file, text string) {
	t.Helper()
	h.Write(t, file)
	h.Must(t, os.WriteFile(file, []byte(text), 0o600))
}

const olderManifest = `spec:
  containers:
  - command: [etcd, --data-dir=/var/lib/etcd%s]
    volumeMounts: [{mountPath: /var/lib/etcd, name: etcd}, {mountPath: /wal, name: fast}]
  volumes: [{hostPath: {path: %s}, name: etcd}, {hostPath: {path: /fast/wal}, name: fast}]
`

func TestDatabaseGoesWhateverItsVolumeIsCalled(t *testing.T) {
	onHost(t, func(t *testing.T) {
		for _, dir := range []string{etcdDir, "/srv/etcd"} {
			h.Write(t, dir+"/member/db")
			writeText(t, etcdManifest, fmt.Sprintf(olderManifest, "", dir))
			wantNoUser(t, runJSON(t, 0, kubeadm...))
			h.WantEntries(t, dir)
		}
	})
}

func TestWhatStaysOfEtcdAndTheKubeletIsNamed(t *testing.T) {
	for name, c := range map[string]struct {
		layout      []string
		file, text  string
		named, kept string
	}{
		"a log on another disk":      {nil, etcdManifest, fmt.Sprintf(olderManifest, ", --wal-dir=/wal", etcdDir), "/fast/wal", "/fast/wal/0.wal"},
		"a linked log":               {[]string{"link /var/lib/etcd/member/wal /fast/wal"}, "", "", "/fast/wal", "/fast/wal/0.wal"},
		"a mounted log":              {[]string{"bind /fast/wal /var/lib/etcd/member/wal"}, "", "", "/var/lib/etcd/member/wal", "/fast/wal/0.wal"},
		"a disk in etcd's directory": {[]string{"bind /fast /var/lib/etcd/data"}, "", "", "/var/lib/etcd/data", "/fast/member/db"},
		"upgrade backups":            {nil, "", "", "/etc/kubernetes/tmp", "/etc/kubernetes/tmp/kubeadm-backup-etcd-1/etcd/member/db"},
		"another root":               {nil, kubeletFlags, `KUBELET_KUBEADM_ARGS="--v=2 --root-dir=/data/k"`, "/data/k /data/k/pki", "/data/k/pki/kubelet-client.pem"},
		"a root in extra flags":      {nil, "/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--root-dir /data/k\n#KUBELET_EXTRA_ARGS=--root-dir=/old\n", "/data/k", "/data/k/pods/1/etc-hosts"},
		"another cert-dir":           {nil, kubeletFlags, `KUBELET_KUBEADM_ARGS="--cert-dir=/certs --v=2"`, "/certs", "/certs/kubelet.key"},
		"linked keys":                {[]string{"link " + kubelet + "/pki /certs"}, "", "", "/certs", "/certs/kubelet.key"},
	} {
		t.Run(name, func(t *testing.T) {
			onHost(t, func(t *testing.T) {
				kubeadmNode(t)
				h.Write(t, c.kept)
				if h.Build(t, c.layout...); c.file != "" {
					writeText(t, c.file, c.text)
				}
				wantStaying(t, runJSON(t, 0, "--profile", "kubeadm", "--dry-run"), strings.Fields(c.named)...)
				wantStaying(t, runJSON(t, 0, kubeadm...), strings.Fields(c.named)...)
				h.WantFiles(t, c.kept)
				h.WantEntries(t, kubelet)
			})
		})
	}
}

func TestAnotherRootIsNotNamedIfItIsResetToo(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Write(t, "/data/k/pki/kubelet-client.pem")
		writeText(t, kubeletFlags, `KUBELET_KUBEADM_ARGS="--root-dir=/data/k"`)
		wantNoUser(t, runJSON(t, 0, "--profile", "kubeadm", "--empty", "/data/k"))
		h.WantEntries(t, "/data/k")
	})
}

func TestKeysOfAnExternalEtcdStay(t *testing.T) {
	onHost(t, func(t *testing.T) {
		const key = etcdKeys + "/server-key.pem"
		h.Build(t, "file "+key, "file /etc/kubernetes/pki/ca.key", "file "+hostsDatabase)
		r := runJSON(t, 0, "--profile", "kubeadm", "--keep", etcdDir)
		wantStaying(t, r, etcdKeys)
		wantText(t, r.Summary, "note: "+etcdDir+" stays")
		h.WantFiles(t, key, hostsDatabase)
		h.WantEntries(t, "/etc/kubernetes/pki", "etcd")

		wantStaying(t, runJSON(t, 0, "--profile", "kubeadm", "--empty", etcdDir), etcdKeys)
		wantNoUser(t, runJSON(t, 0, "--profile", "kubeadm", "--remove", etcdKeys))
		h.WantGone(t, etcdKeys)
		h.Write(t, key)
		writeManifest(t, etcdDir)
		wantNoUser(t, runJSON(t, 0, kubeadm...))
		h.WantGone(t, etcdKeys)
	})
}

func TestSourceOfAKeptMountIsPlannedAndNamed(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "file /a/src/f", "file /a/junk", "bind /a/src /b/v")
		args := []string{"--remove", "/a", "--remove", "/b", "--keep", "/b/v"}
		stdout, _ := runTool(t, 0, append(args, "--dry-run")...)
		wantText(t, stdout, "  keep src\n  delete 1 entry: junk\n")
		wantStaying(t, runJSON(t, 0, args...), "/a/src")
		h.WantFiles(t, "/b/v/f")
	})
}

func TestKeepThroughABindOfATargetKeeps(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "file /disk/k/kept", "file /disk/k/junk", "bind /disk/k /k")
		runJSON(t, 0, "--empty", "/k", "--keep", "/disk/k/kept")
		h.WantEntries(t, "/k", "kept")
	})
}

func TestWhatGoesIsNotNamed(t *testing.T) {
	for name, c := range map[string]struct{ layout, args []string }{
		"bound from a disk":      {layout: []string{"bind /disk/kubelet " + kubelet, "file " + kubelet + "/pki/kubelet.key"}},
		"in an outer path":       {[]string{"file " + etcdKeys + "/server.key"}, []string{"--remove", "/etc/kubernetes"}},
		"a worker's own backups": {layout: []string{"file /etc/kubernetes/tmp/kubeadm-kubelet-config1/config.yaml"}},
	} {
		t.Run(name, func(t *testing.T) {
			onHost(t, func(t *testing.T) {
				h.Build(t, c.layout...)
				kubeadmNode(t)
				wantNoUser(t, runJSON(t, 0, append(c.args, kubeadm...)...))
			})
		})
	}
}

func TestDatabaseInASubdirectoryGoesAndTheRunCanBeRepeated(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Write(t, etcdDir+"/data/member/db")
		writeText(t, etcdManifest, fmt.Sprintf(olderManifest, "/data", etcdDir))
		for range 2 {
			wantNoUser(t, runJSON(t, 0, kubeadm...))
			h.WantEntries(t, etcdDir)
		}
	})
}

func TestSymlinkStaysIfItIsKeptOrNeeded(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "file /data/f", "dir /junk", "link /to-kept /data", "link /to-emptied /junk", "link /kept/link /data")
		runJSON(t, 0, "--remove", "/to-kept", "--keep", "/to-kept/f", "--remove", "/to-emptied", "--empty", "/to-emptied",
			"--remove", "/kept/link", "--keep", "/kept")
		h.WantFiles(t, "/to-kept/f", "/kept/link/f")
		h.WantEntries(t, "/to-emptied")
	})
}

func TestKeepIsNotDroppedForAFaultOfItsTarget(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "dir /data", "link /link /data")
		if got := concerning(t.Context(), []cleanup.Target{{Path: "/link"}}, []string{"/link"}); len(got) != 1 {
			t.Errorf("got %q", got)
		}
	})
}
