package main

import (
	"context"
	"path"
	"regexp"
	"slices"
	"time"
)

const (
	kubeletFlags = kubeletDir + "/kubeadm-flags.env"

	etcdData    = "etcd's data"
	kubeletKeys = "the kubelet's keys"
)

// A valuable is a directory that the operator takes for gone once the node is clean.
type valuable struct{ path, holds string }

// watch has the directories named if anything in them stays.
func (r *reset) watch(holds string, dirs ...string) {
	for _, dir := range dirs {
		if v := (valuable{path.Clean(dir), holds}); path.IsAbs(dir) && !slices.Contains(r.valuables, v) {
			r.valuables = append(r.valuables, v)
		}
	}
}

var comment = regexp.MustCompile(`(?m)^\s*#.*$`)

// watchKubelet reads the flags that kubeadm's unit gives the kubelet.
func (r *reset) watchKubelet(ctx context.Context) error {
	flags, err := look(ctx, r, kubeletFlags, func() (texts []string) {
		for _, file := range append(glob("/etc/systemd/system/kubelet.service.d/*.conf"), kubeletFlags, "/etc/default/kubelet", "/etc/sysconfig/kubelet") {
			texts = append(texts, comment.ReplaceAllString(read(file), ""))
		}
		return texts
	})
	r.watch(kubeletKeys, kubeletDir+"/pki", flagValue(flags, "cert-dir"))
	if root := flagValue(flags, "root-dir"); root != "" {
		r.watch(kubeletKeys, root+"/pki")
		r.watch("the kubelet's files", root)
	}
	return err
}

// nameWhatStays warns of what the plan leaves unasked, and notes the valuables that the operator keeps.
func (r *reset) nameWhatStays(ctx context.Context) {
	var named []string
	name := func(p, why string) {
		switch text := quote(p) + " stays: " + why; {
		case withinAny(p, named):
		case withinAny(p, r.kept):
			r.report.notes = append(r.report.notes, text)
		default:
			r.report.Warnings, r.report.leaves = append(r.report.Warnings, text), true
		}
		named = append(named, p)
	}
	for _, v := range r.valuables {
		for _, p := range r.staying(ctx, v.path) {
			name(p, "it holds "+v.holds)
		}
	}
	for _, t := range r.targets {
		for _, p := range t.plan.Keep {
			if !withinAny(p, r.kept) && !r.isNeeded(p) {
				name(p, "what is kept needs it")
			}
		}
	}
}

// staying returns where the files of dir stay: dir itself, or what a symlink or a mount in it shows.
func (r *reset) staying(ctx context.Context, dir string) (paths []string) {
	limited, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	ends, err := look(limited, r, dir, func() (ends []string) {
		for _, p := range append(contents(dir), dir) {
			if end := last(follow(p)); p == dir || !isMissing(end) {
				ends = append(ends, end)
			}
		}
		return ends
	})
	if ctx.Err() != nil {
		return nil
	} else if err != nil { // What cannot be read is named.
		return []string{dir}
	}
	dir = last(ends)
	for _, p := range ends[:len(ends)-1] {
		switch {
		case r.lostAt(p) != "":
		case within(p, dir) && r.mounts.on[p].Path == "" && r.lostAt(dir) == "":
			paths = append(paths, dir)
		default:
			paths = append(paths, p)
		}
	}
	return paths
}
