package main

import (
	"context"
	"path"
	"slices"

	"go.yaml.in/yaml/v3"
)

const (
	etcdDir      = "/var/lib/etcd"
	etcdManifest = "/etc/kubernetes/manifests/etcd.yaml"
)

// findEtcd replaces the profile's target for etcd with the database that is this node's. Only etcd.yaml
// shows which: the one in /var/lib/etcd may be of an etcd that runs on the host, as kubespray's does.
func (r *reset) findEtcd(ctx context.Context) (err error) {
	given := slices.Clone(r.keep)
	for _, t := range r.targets {
		if t.isTree() {
			given = append(given, t.Path)
		}
	}
	for i, t := range r.targets {
		if t.Action == emptyIfOurs && err == nil {
			r.targets[i], err = look(ctx, r, etcdManifest, func() target { return judgeEtcd(given) })
		}
	}
	return err
}

// judgeEtcd takes the paths whose fate the operator has settled.
func judgeEtcd(given []string) target {
	isOpen := func(p string) bool {
		return !slices.ContainsFunc(given, func(dir string) bool { return within(last(follow(p)), last(follow(dir))) })
	}
	isData := func(p string) bool { return path.Base(p) != "lost+found" && isOpen(p) }
	const settle = "pass --empty " + etcdDir + " to delete what is there, or --keep " + etcdDir
	usual := target{Path: etcdDir, Action: empty}
	switch named, err := etcdDataDir(read(etcdManifest)); {
	case err != nil && isOpen(etcdDir):
		usual.refused = refuse(etcdManifest, "it cannot be read, so nothing shows where etcd's database is: "+err.Error(), "mend it, or "+settle)
	case named == "" && slices.ContainsFunc(glob(etcdDir+"/*"), isData):
		usual.refused = refuse(etcdDir, "it holds data, and no etcd.yaml says that this is of the node's own etcd", settle)
	case named != "" && last(follow(named)) != last(follow(etcdDir)):
		// A file's word is no reason to empty a directory.
		return target{Path: path.Join(named, "member"), Action: remove}
	}
	return usual
}

// etcdDataDir returns "" for a manifest that is empty, or has no such volume on the host.
func etcdDataDir(manifest string) (dir string, err error) {
	var pod struct {
		Spec struct {
			Volumes []struct {
				Name     string
				HostPath *struct{ Path string } `yaml:"hostPath"`
			}
		}
	}
	if err := yaml.Unmarshal([]byte(manifest), &pod); err != nil {
		return "", err
	}
	for _, v := range pod.Spec.Volumes {
		if v.Name == "etcd-data" && v.HostPath != nil {
			err = pathFlag(func(p string) { dir = p })(v.HostPath.Path)
		}
	}
	return dir, err
}
