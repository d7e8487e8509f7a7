package main

import (
	"context"
	"os"
	"path"
	"slices"
)

var profiles = map[string][]target{
	"kubeadm": {
		{Path: "/var/lib/kubelet", Action: empty},
		{Path: "/etc/kubernetes/pki", Action: empty},
		{Path: etcdDir, Action: emptyIfOurs},
		{Path: "/etc/kubernetes/admin.conf", Action: remove},
		{Path: "/etc/kubernetes/super-admin.conf", Action: remove},
		{Path: "/etc/kubernetes/kubelet.conf", Action: remove},
		{Path: "/etc/kubernetes/bootstrap-kubelet.conf", Action: remove},
		{Path: "/etc/kubernetes/controller-manager.conf", Action: remove},
		{Path: "/etc/kubernetes/scheduler.conf", Action: remove},
		{Path: path.Dir(etcdManifest), Action: empty, last: []string{etcdManifest}},
	},
	"k0s": {
		{Path: "/var/lib/k0s", Action: removeUnlessPlaced},
		{Path: "/run/k0s", Action: removeUnlessPlaced},
		{Path: "/etc/k0s/k0stoken", Action: remove},
		{Path: "/etc/cni/net.d/10-calico.conflist", Action: remove},
		{Path: "/etc/cni/net.d/calico-kubeconfig", Action: remove},
		{Path: "/etc/cni/net.d/10-kuberouter.conflist", Action: remove},
		{Path: "/etc/k0s", Action: removeIfEmpty},
	},
}

// addNetworkNamespaces adds those that the CNI has made for k0s's pods.
func (r *reset) addNetworkNamespaces(ctx context.Context) error {
	if !slices.Contains(r.profiles, "k0s") {
		return nil
	}
	files, err := look(ctx, r, "/run/netns", func() []string { return glob("/run/netns/cni-*") })
	for _, file := range files {
		r.targets = append(r.targets, target{Path: file, Action: removeIfIdle})
	}
	return err
}

// isOccupied reports whether a process is in the network namespace that is mounted on file.
func isOccupied(file string) bool {
	namespace, err := os.Stat(file)
	return err == nil && slices.ContainsFunc(glob("/proc/[0-9]*/ns/net"), func(link string) bool {
		theirs, err := os.Stat(link)
		return err == nil && os.SameFile(namespace, theirs)
	})
}
