package main

import (
	"fmt"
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
		fmt.Sprintf(kubeadmManifest, "/data/etcd"):                "/data/etcd",
		fmt.Sprintf(kubeadmManifest, "/my data/etcd # moved"):     "/my data/etcd",
		fmt.Sprintf(kubeadmManifest, `"/data/a,b"`):               "/data/a,b",
		fmt.Sprintf(kubeadmManifest, "'/data'\n      # path: /b"): "/data",
		"volumes:\r\n- name: etcd-data\r\n  hostPath:\r\n    # path: /old\r\n    path: /d\r\n- name: b\r\n  hostPath: {path: /b}\r\n":        "/d",
		"volumeMounts: [{name: etcd-data}]\nvolumes: [{name: etcd-data-old, hostPath: {path: /b}}, {name: etcd-data, hostPath: {path: /d}}]": "/d",
		`{"spec":{"volumes":[{"hostPath":{"path":"/b"},"name":"certs"},{"hostPath":{"type":"Directory","path":"/d"},"name":"etcd-data"}]}}`:  "/d",
		"volumes:\n- name: etcd-data\n  emptyDir: {}\n- name: b\n  hostPath: {path: /b}\n":                                                   "",
	} {
		if got := etcdDataDir(manifest); got != want {
			t.Errorf("got %q, want %q, from:\n%s", got, want, manifest)
		}
	}
}
