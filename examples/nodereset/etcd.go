package main

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"
)

const (
	etcdDir      = "/var/lib/etcd"
	etcdKeys     = "/etc/kubernetes/pki/etcd"
	etcdManifest = "/etc/kubernetes/manifests/etcd.yaml"
)

// An etcd is what the node shows of one.
type etcd struct {
	etcdPaths
	damage       error // why etcd.yaml cannot be read
	isElsewhere  bool  // etcd.yaml names another directory than etcdDir
	isSettled    bool  // the operator has given etcdDir to some flag
	hasOpenData  bool  // etcdDir holds something that the operator has given to none
	hasOtherKeys bool  // etcdKeys has keys, and the operator has not asked to delete them
}

// findEtcd points the profile's target for etcd at the database that is this node's. Only etcd.yaml
// shows which: the one in /var/lib/etcd may be of an etcd that runs on the host, as kubespray's does.
func (r *reset) findEtcd(ctx context.Context) error {
	kept, deleted := slices.Clone(r.keep), slices.Clone(r.named)
	e, err := look(ctx, r, etcdManifest, func() etcd { return inspectEtcd(kept, deleted) })
	const settle = "pass --empty " + etcdDir + " to delete what is there, or --keep " + etcdDir
	switch {
	case e.damage != nil && !e.isSettled:
		r.refused = refuse(etcdManifest, "it cannot be read, so nothing shows where etcd's database is: "+e.damage.Error(), "mend it, or "+settle)
	case e.damage != nil:
		r.report.Warnings = append(r.report.Warnings, etcdManifest+" cannot be read, so etcd's data may stay elsewhere: "+e.damage.Error())
	case e.data == "" && e.hasOpenData:
		r.refused = refuse(etcdDir, "it holds data, and no etcd.yaml says that this is of the node's own etcd", settle)
	case e.isElsewhere: // A file's word is no reason to empty a directory.
		i := slices.IndexFunc(r.given, func(t target) bool { return t.Path == etcdDir && t.Action == empty })
		r.given[i] = target{Path: path.Join(e.data, "member"), Action: remove}
	}
	if e.data == "" && e.hasOtherKeys { // An etcd that is not the node's own needs them to start again.
		r.spared = append(r.spared, etcdKeys)
	}
	r.watch(etcdData, append([]string{etcdDir, etcdDir + "/member"}, e.parts...)...)
	r.watch("etcd's keys", etcdKeys)
	return err
}

// inspectEtcd takes the paths that the operator has given to keep, and to delete.
func inspectEtcd(kept, deleted []string) (e etcd) {
	isIn := func(p string, dirs []string) bool {
		return slices.ContainsFunc(dirs, func(dir string) bool { return within(last(follow(p)), last(follow(dir))) })
	}
	if text, err := os.ReadFile(etcdManifest); err == nil {
		e.etcdPaths, e.damage = parseEtcdManifest(string(text))
	} else if !errors.Is(err, fs.ErrNotExist) {
		e.damage = errors.Unwrap(err)
	}
	given := slices.Concat(kept, deleted)
	e.isElsewhere = e.data != "" && last(follow(e.data)) != last(follow(etcdDir))
	e.isSettled = isIn(etcdDir, given)
	e.hasOpenData = slices.ContainsFunc(contents(etcdDir), func(p string) bool { return !isIn(p, given) })
	e.hasOtherKeys = len(glob(etcdKeys+"/*key*")) > 0 && !isIn(etcdKeys, deleted)
	return e
}
