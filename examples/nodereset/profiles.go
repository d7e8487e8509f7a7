package main

import (
	"cmp"
	"context"
	"path"
	"slices"

	"github.com/teardown/teardown/mount"
)

const (
	kubeletDir     = "/var/lib/kubelet"
	kubeadmBackups = "/etc/kubernetes/tmp"
)

type profile struct {
	targets []target
	// last go once all else has: what a guard and the plan read, so that a run that fails can be repeated.
	last []string
	// look adds what depends on the node.
	look func(*reset, context.Context) error
}

var profiles = map[string]profile{
	"kubeadm": {
		targets: []target{
			{Path: kubeletDir, Action: empty},
			{Path: "/etc/kubernetes/pki", Action: empty},
			{Path: etcdDir, Action: empty}, // but see findEtcd
			{Path: "/etc/kubernetes/admin.conf", Action: remove},
			{Path: "/etc/kubernetes/super-admin.conf", Action: remove},
			{Path: "/etc/kubernetes/kubelet.conf", Action: remove},
			{Path: "/etc/kubernetes/bootstrap-kubelet.conf", Action: remove},
			{Path: "/etc/kubernetes/controller-manager.conf", Action: remove},
			{Path: "/etc/kubernetes/scheduler.conf", Action: remove},
			{Path: path.Dir(etcdManifest), Action: empty},
		},
		last: []string{etcdManifest, kubeletFlags, kubeletDir + "/pki", "/etc/kubernetes/kubelet.conf", "/etc/kubernetes/pki/ca.crt"},
		look: (*reset).lookAtKubeadm,
	},
	"k0s": {
		targets: []target{
			{Path: "/var/lib/k0s", Action: removeUnlessPlaced},
			{Path: "/run/k0s", Action: removeUnlessPlaced},
			{Path: "/etc/k0s/k0stoken", Action: remove},
			{Path: "/etc/cni/net.d/10-calico.conflist", Action: remove},
			{Path: "/etc/cni/net.d/calico-kubeconfig", Action: remove},
			{Path: "/etc/cni/net.d/10-kuberouter.conflist", Action: remove},
			{Path: "/etc/k0s", Action: removeIfEmpty},
		},
		look: (*reset).lookAtK0s,
	},
}

func (r *reset) lookAtProfiles(ctx context.Context) error {
	for _, name := range r.profiles {
		for _, p := range profiles[name].last {
			// Every unmount comes before any deletion, so a path with a mount cannot wait.
			if inside, _ := mount.List(ctx, p, mount.FollowRoot()); len(inside) == 0 {
				r.last = append(r.last, p)
			}
		}
		if err := profiles[name].look(r, ctx); err != nil {
			return err
		}
	}
	return nil
}

func (r *reset) lookAtKubeadm(ctx context.Context) error {
	backups, err := look(ctx, r, kubeadmBackups, func() []string { return glob(kubeadmBackups + "/*etcd*") })
	if len(backups) > 0 {
		r.watch("kubeadm's upgrade backups of etcd's data", kubeadmBackups)
	}
	if err = cmp.Or(err, r.watchKubelet(ctx)); err != nil {
		return err
	}
	return r.findEtcd(ctx)
}

// lookAtK0s adds the network namespaces that the CNI has made for k0s's pods.
func (r *reset) lookAtK0s(ctx context.Context) error {
	r.watch(etcdData, "/var/lib/k0s/etcd/member")
	r.watch(kubeletKeys, "/var/lib/k0s/kubelet/pki")
	files, err := look(ctx, r, "/run/netns", func() []string { return glob("/run/netns/cni-*") })
	for _, file := range files {
		r.given = append(r.given, target{Path: file, Action: removeIfIdle})
	}
	return err
}

type fileID struct{ device, inode uint64 }

// idleNetworkNamespaces returns those of the targets that no process is in now.
func (r *reset) idleNetworkNamespaces() []*target {
	files := r.pick(func(t *target) bool { return t.Action == removeIfIdle })
	if len(files) == 0 {
		return nil
	}
	occupied := map[fileID]bool{}
	for _, link := range glob("/proc/[0-9]*/ns/net") {
		occupied[identify(link)] = true
	}
	delete(occupied, fileID{})
	return slices.DeleteFunc(files, func(t *target) bool { return occupied[identify(t.real)] })
}
