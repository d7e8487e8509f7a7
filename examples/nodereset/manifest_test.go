package main

import (
	"fmt"
	"strings"
	"testing"
)

const kubeadmManifest = `spec:
  containers:
  - livenessProbe:
      httpGet:
        path: /livez
    name: etcd
    volumeMounts:
    - mountPath: /var/lib/etcd
      name: etcd-data
  volumes:
  - hostPath:
      path: /etc/kubernetes/pki/etcd
      type: DirectoryOrCreate
    name: etcd-certs
  - hostPath:
      path: %s
      type: DirectoryOrCreate
    name: etcd-data
status: {}
`

func TestEtcdDataIsFoundInEveryStyle(t *testing.T) {
	for manifest, want := range map[string]string{
		fmt.Sprintf(kubeadmManifest, "/data/etcd/"):                                                                                         "/data/etcd",
		fmt.Sprintf(kubeadmManifest, "/my data/etcd # moved"):                                                                               "/my data/etcd",
		fmt.Sprintf(kubeadmManifest, `"/data/a,b\x21"`):                                                                                     "/data/a,b!",
		fmt.Sprintf(kubeadmManifest, "'/data'\n      # path: /b"):                                                                           "/data",
		fmt.Sprintf(kubeadmManifest, ">-\n        /folded"):                                                                                 "/folded",
		"\ufeff---\r\nx: &d /d\r\nspec:\r\n  volumes:\r\n  - name: etcd-data\r\n    hostPath: {path: *d}\r\n":                               "/d",
		`{"spec":{"volumes":[{"hostPath":{"path":"/b"},"name":"certs"},{"hostPath":{"type":"Directory","path":"/d"},"name":"etcd-data"}]}}`: "/d",
	} {
		if got, err := parseEtcdManifest(manifest); got.data != want || err != nil {
			t.Errorf("got %q, %v, want %q, from:\n%s", got, err, want, manifest)
		}
	}
}

func TestDataDirIsFollowedThroughTheVolumeMounts(t *testing.T) {
	const pod = `spec:
  containers:
  - {name: sidecar, volumeMounts: [{name: logs, mountPath: /data}]}
  - {%s, volumeMounts: [{name: etcd, mountPath: /data/}, {name: logs, mountPath: /data/log, subPath: node}, {name: scratch, mountPath: /tmp}]}
  volumes:
  - {name: etcd, hostPath: {path: /srv/etcd}}
  - {name: etcd-data, hostPath: {path: /decoy}}
  - {name: logs, hostPath: {path: /fast}}
  - {name: scratch, emptyDir: {}}
`
	const usual = "{/srv/etcd [/srv/etcd/member /srv/etcd/member/wal]}"
	for container, want := range map[string]string{
		"command: [etcd, --data-dir=/data]":                               usual,
		"command: [etcd], args: [--data-dir, /old, -data-dir, /data/]":    usual,
		`command: [sh, -c, "exec etcd --name a --data-dir '/data' 2>&1"]`: usual,
		"command: [etcd, --data-dir=$(DATA)]":                             "{/decoy [/decoy/member]}",
		"env: [{name: ETCD_DATA_DIR, value: /data}]":                      usual,
		"command: [etcd, --data-dir=/data/my node]":                       "{/srv/etcd/my node [/srv/etcd/my node/member /srv/etcd/my node/member/wal]}",
		"command: [etcd, --data-dir=/data, --wal-dir=/data/log/wal]":      "{/srv/etcd [/srv/etcd/member /fast/node/wal]}",
	} {
		if got, err := parseEtcdManifest(fmt.Sprintf(pod, container)); fmt.Sprint(got) != want || err != nil {
			t.Errorf("%s: got %v, %v, want %s", container, got, err, want)
		}
	}
}

func TestDamagedManifestGetsItsCause(t *testing.T) {
	good := fmt.Sprintf(kubeadmManifest, "/data")
	for manifest, want := range map[string]string{
		strings.ReplaceAll(good, "  ", "\t"):                                       "line 2 is indented with a tab",
		strings.ReplaceAll(good, " ", "\u00a0"):                                    "line 2 has a no-break space",
		strings.Replace(good, "path: /data", "path:\u00a0/data", 1):                "line 16 has a no-break space",
		strings.Replace(good, "name: etcd-data\ns", "\u00a0name: etcd-data\ns", 1): "line 18 has a no-break space",
		"```yaml\n" + good + "```\n":                                               "line 1 is a Markdown fence",
		"":                                                                         "empty",
		" \r\n":                                                                    "empty",
		"# only a comment":                                                         "no hostPath",
		"just text":                                                                "line 1 does not fit",
		"spec:\n  volumes: 3":                                                      "line 2 does not fit",
		"spec: [":                                                                  "line 1",
		fmt.Sprintf(kubeadmManifest, "data"):                                       "absolute",
		fmt.Sprintf(kubeadmManifest, "/a/../b"):                                    `".."`,
		"spec: {containers: [{command: [etcd, --data-dir=$(DATA)]}]}":                                     "no hostPath",
		"spec: {volumes: [{name: etcd-data, emptyDir: {}}, {name: etcd-data-old, hostPath: {path: /b}}]}": "no hostPath",
		strings.Split(good, "  volumes:")[0]:                                                              "no hostPath",
	} {
		if _, err := parseEtcdManifest(manifest); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "struct") {
			t.Errorf("got %v, want %q, from:\n%s", err, want, manifest)
		}
	}
	if got, err := parseEtcdManifest("# a\u00a0note\n" + good); got.data != "/data" || err != nil {
		t.Errorf("got %v, %v", got, err)
	}
}
