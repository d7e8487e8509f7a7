package main

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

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
		"a log on another disk": {nil, etcdManifest, fmt.Sprintf(olderManifest, ", --wal-dir=/wal", etcdDir), "/fast/wal", "/fast/wal/0.wal"},
		"a linked log":          {[]string{"link /var/lib/etcd/member/wal /fast/wal"}, "", "", "/fast/wal", "/fast/wal/0.wal"},
		"a mounted log":         {[]string{"bind /fast/wal /var/lib/etcd/member/wal"}, "", "", "/var/lib/etcd/member/wal", "/fast/wal/0.wal"},
		"upgrade backups":       {nil, "", "", "/etc/kubernetes/tmp", "/etc/kubernetes/tmp/kubeadm-backup-etcd-1/etcd/member/db"},
		"another root":          {nil, kubeletFlags, `KUBELET_KUBEADM_ARGS="--v=2 --root-dir=/data/k"`, "/data/k /data/k/pki", "/data/k/pki/kubelet-client.pem"},
		"a root in extra flags": {nil, "/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--root-dir /data/k\n", "/data/k", "/data/k/pods/1/etc-hosts"},
		"another cert-dir":      {nil, kubeletFlags, `KUBELET_KUBEADM_ARGS="--cert-dir=/certs --v=2"`, "/certs", "/certs/kubelet.key"},
		"linked keys":           {[]string{"link " + kubelet + "/pki /certs"}, "", "", "/certs", "/certs/kubelet.key"},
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
		const key = etcdKeys + "/server.key"
		h.Build(t, "file "+key, "file /etc/kubernetes/pki/ca.key", "file "+hostsDatabase)
		r := runJSON(t, 0, "--profile", "kubeadm", "--keep", etcdDir)
		wantStaying(t, r, etcdKeys)
		wantText(t, r.Summary, "note: "+etcdDir+"/member stays")
		h.WantFiles(t, key, hostsDatabase)
		h.WantEntries(t, "/etc/kubernetes/pki", "etcd")

		for _, flags := range [][]string{{"--empty", etcdDir}, {"--remove", etcdKeys}} {
			h.Write(t, key)
			wantNoUser(t, runJSON(t, 0, append(flags, kubeadm...)...))
			h.WantGone(t, etcdKeys)
		}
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
