package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/mount"
)

var (
	// podVolume matches the mount point of a volume, and gives the directory of its pod or of the kubelet's plugins.
	podVolume = regexp.MustCompile(`^(.*?/pods/[^/]+)/volume(?:s|-subpaths|Devices)/|^(.+?)/volumes/kubernetes\.io~|^(.*?/plugins/kubernetes\.io)/`)
	// ephemeral matches the mounts whose data belongs to their pod, and those of a part of a volume.
	ephemeral = regexp.MustCompile(`/volumes/kubernetes\.io~(?:empty-dir|secret|configmap|projected|downward-api|git-repo)/|/volume-subpaths/`)
	// claim matches the name of a directory that a provisioner has made for a volume.
	claim = regexp.MustCompile(`(?:^|-)pvc-[0-9a-f]`)
	// storageDirs are those of the local-path provisioner, and hold nothing but volumes.
	storageDirs = []string{"/var/lib/rancher/k3s/storage", "/opt/local-path-provisioner"}
)

// checkVolumes refuses the pods' volumes whose data the reset would delete, and those that it would miss.
func (r *reset) checkVolumes(ctx context.Context) (refused error) {
	var volumes []string
	for _, m := range r.mounts.all {
		if r.mounts.going[m.Path] && podVolume.MatchString(m.Path) && !ephemeral.MatchString(m.Path) {
			image := read(fmt.Sprintf("/sys/dev/block/%d:%d/loop/backing_file", m.Major, m.Minor))
			volumes = append(volumes, cmp.Or(strings.TrimSuffix(image, "\n"), m.Path))
		}
	}
	// The host has no mount of a hostPath volume, nor of any on a drained node.
	for _, t := range r.trees {
		if on := r.mounts.holding(t.real); !r.isUnmounted(t.real) && (!on.IsNetwork() || on.Path == "/") {
			found, err := look(ctx, r, t.Path, func() []string { return r.mounts.findClaims(t.real, 4) })
			volumes, refused = append(volumes, found...), multierr.Append(refused, err)
		}
	}
	named := map[string]bool{"": true}
	for _, volume := range volumes {
		if dir := r.lostAt(volume); !named[dir] && !r.isGivenUp(dir) {
			named[dir] = true
			refused = multierr.Append(refused, refuse(dir, "it holds a pod's persistent volume", "pass --keep with this path to leave it, or --remove to delete its data"))
		}
	}
	if len(r.profiles) > 0 {
		refused = multierr.Append(refused, r.refuseMissedVolumes(ctx))
	}
	return refused
}

// findClaims searches some levels below dir. It enters no mount, nor the directories in which the kubelet
// names mount points after their volumes.
func (m mounts) findClaims(dir string, levels int) (found []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		switch p := path.Join(dir, entry.Name()); {
		case !entry.IsDir() || m.on[p].Path != "" || entry.Name() == "pods" || entry.Name() == "kubernetes.io":
		case claim.MatchString(entry.Name()) && len(contents(p)) > 0:
			found = append(found, p)
		case levels > 1:
			found = append(found, m.findClaims(p, levels-1)...)
		}
	}
	return found
}

// isGivenUp reports whether the operator has named a volume to be deleted, or the directory that holds the
// volumes. A path that is reset for its own sake does not count as that.
func (r *reset) isGivenUp(volume string) bool {
	return slices.ContainsFunc(r.trees, func(t *target) bool {
		isInner := slices.ContainsFunc(r.trees, func(outer *target) bool { return within(path.Dir(t.real), outer.real) })
		return slices.Contains(r.named, t.Path) && (t.real == volume || t.real == path.Dir(volume) && (isInner || slices.Contains(storageDirs, t.Path)))
	})
}

// refuseMissedVolumes keeps a profile from calling a node clean whose pods have their directories elsewhere.
func (r *reset) refuseMissedVolumes(ctx context.Context) (refused error) {
	settled := slices.Clone(r.kept)
	for _, t := range r.trees {
		settled = append(settled, t.real)
	}
	// A directory that is bound from a disk shows each volume under both paths.
	owners, isSettled := map[mount.Mount][]string{}, map[mount.Mount]bool{}
	for _, m := range r.mounts.all {
		if match := podVolume.FindStringSubmatch(m.Path); match != nil {
			owner := cmp.Or(match[1:]...)
			volume := mount.Mount{Path: m.Path[len(path.Dir(owner)):], Major: m.Major, Minor: m.Minor, FSRoot: m.FSRoot}
			owners[volume], isSettled[volume] = append(owners[volume], owner), isSettled[volume] || withinAny(m.Path, settled)
			if path.Base(path.Dir(owner)) == "pods" {
				r.watch("keys, which may be the kubelet's", path.Dir(path.Dir(owner))+"/pki")
			}
		}
	}
	var missed, named []string
	for volume, dirs := range owners {
		if !isSettled[volume] {
			missed = append(missed, dirs[0])
		}
	}
	for _, dir := range slices.Sorted(slices.Values(missed)) {
		if withinAny(dir, named) {
			continue
		}
		// The operator may empty what is named, so that must hold nothing but pods.
		if onlyPods, _ := look(ctx, r, dir, func() bool { return holdsOnlyPods(path.Dir(dir)) }); onlyPods {
			dir = path.Dir(dir)
		}
		named = append(named, dir)
		refused = multierr.Append(refused, refuse(dir, "pod volumes are mounted there, outside all that is reset", "pass --empty with this path to reset it too, or --keep to leave it"))
	}
	return refused
}

func holdsOnlyPods(dir string) bool {
	pods := contents(dir)
	return len(pods) > 0 && !slices.ContainsFunc(pods, func(pod string) bool { return isMissing(pod + "/volumes") })
}
