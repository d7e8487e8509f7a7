package main

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"
)

const etcdManifest = "/etc/kubernetes/manifests/etcd.yaml"

// checkEtcd warns if the reset deletes the only record of where etcd's data is, and not the
// data. A path read from a file is never emptied on that file's word.
func (r *reset) checkEtcd(ctx context.Context) error {
	covered := func(p string) bool {
		end := last(follow(p))
		return slices.ContainsFunc(r.targets, func(t target) bool {
			return t.isTree() && within(end, t.real) && (p != etcdManifest || !slices.Contains(t.keep, end))
		})
	}
	if !slices.ContainsFunc(r.report.Targets, func(t targetReport) bool { return t.Path == "/etc/kubernetes/manifests" && t.hasWork() }) {
		return nil
	}
	left, err := look(ctx, r, etcdManifest, func() string {
		dir := etcdDataDir(read(etcdManifest))
		if dir == "" || !covered(etcdManifest) || covered(dir) {
			return ""
		}
		if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
			return ""
		}
		return dir
	})
	if left != "" {
		r.report.leavesEtcd = true
		r.warn("etcd.yaml puts etcd's data in " + quote(left) + ", which stays: to delete it, pass --empty " + quote(left))
	}
	return err
}

// These read as much of YAML and JSON as one warning is worth, which spares the module a parser.
var (
	yamlComment = regexp.MustCompile(`(?m)(^|\s)#.*`)
	nextVolume  = regexp.MustCompile(`(?m)^\s*-\s|\}\s*,\s*\{|\bvolumes"?\s*:`)
	etcdVolume  = regexp.MustCompile(`\bname"?\s*:\s*["']?etcd-data["'\s,}]`)
	hostPath    = regexp.MustCompile(`(?s)\bhostPath\b.*?\bpath"?\s*:\s*("[^"]*"|'[^']*'|[^\r\n,}]*)`)
)

func etcdDataDir(manifest string) string {
	for _, volume := range nextVolume.Split(yamlComment.ReplaceAllString(manifest, ""), -1) {
		if match := hostPath.FindStringSubmatch(volume); match != nil && etcdVolume.MatchString(volume+"\n") {
			return strings.Trim(match[1], `"' `)
		}
	}
	return ""
}
