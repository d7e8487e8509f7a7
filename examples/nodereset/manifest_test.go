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
		fmt.Sprintf(kubeadmManifest, "/data/etcd/"):                                                                                         "/data/etcd",
		fmt.Sprintf(kubeadmManifest, "/my data/etcd # moved"):                                                                               "/my data/etcd",
		fmt.Sprintf(kubeadmManifest, `"/data/a,b\x21"`):                                                                                     "/data/a,b!",
		fmt.Sprintf(kubeadmManifest, "'/data'\n      # path: /b"):                                                                           "/data",
		fmt.Sprintf(kubeadmManifest, ">-\n        /folded"):                                                                                 "/folded",
		"\ufeff---\r\nx: &d /d\r\nspec:\r\n  volumes:\r\n  - name: etcd-data\r\n    hostPath: {path: *d}\r\n":                               "/d",
		`{"spec":{"volumes":[{"hostPath":{"path":"/b"},"name":"certs"},{"hostPath":{"type":"Directory","path":"/d"},"name":"etcd-data"}]}}`: "/d",
		"spec: {volumes: [{name: etcd-data, emptyDir: {}}, {name: etcd-data-old, hostPath: {path: /b}}]}":                                   "",
		"": "",
	} {
		if got, err := etcdDataDir(manifest); got != want || err != nil {
			t.Errorf("got %q, %v, want %q, from:\n%s", got, err, want, manifest)
		}
	}
	for _, manifest := range []string{"spec: [", "just text", fmt.Sprintf(kubeadmManifest, "data"), fmt.Sprintf(kubeadmManifest, "/a/../b"), fmt.Sprintf(kubeadmManifest, `""`)} {
		if got, err := etcdDataDir(manifest); err == nil {
			t.Errorf("got %q from:\n%s", got, manifest)
		}
	}
}
