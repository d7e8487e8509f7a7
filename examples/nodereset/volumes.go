package main

import (
	"cmp"
	"context"
	"fmt"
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
	// claim matches the directory that a provisioner has made for a volume.
	claim = regexp.MustCompile(`^.*/pvc-[0-9a-f]{8}-[^/]*`)
	// storageDirs are those of the local-path provisioner. A drained node has no mount that would show them.
	storageDirs = []string{"/var/lib/rancher/k3s/storage", "/opt/local-path-provisioner"}
)

// checkVolumes refuses the pods' volumes that the reset would miss, and those whose data it would delete.
func (r *reset) checkVolumes(ctx context.Context) error {
	table, err := mount.System().List(ctx, mount.Query{Root: "/"})
	if err != nil {
		return err
	}
	stored, err := look(ctx, r, storageDirs[0], func() (dirs []string) {
		for _, dir := range storageDirs {
			dirs = append(dirs, contents(last(follow(dir)))...)
		}
		return dirs
	})
	for _, h := range r.users { // A hostPath volume is mounted in its container alone.
		if dir := claim.FindString(h.Path); dir != "" && !podVolume.MatchString(dir+"/") {
			stored = append(stored, dir)
		}
	}
	for _, dir := range slices.Compact(slices.Sorted(slices.Values(append(stored, r.sourcesOfVolumes(table)...)))) {
		if r.deletes(dir) && !r.isGivenUp(dir) {
			err = multierr.Append(err, refuse(dir, "it holds a pod's persistent volume", "pass --keep with this path to leave it, or --remove to delete its data"))
		}
	}
	if len(r.profiles) > 0 {
		err = multierr.Append(err, r.refuseMissedVolumes(ctx, table))
	}
	return err
}

// isGivenUp reports whether the operator has named a volume to be deleted, or the directory that holds the
// volumes. A path that is reset for its own sake does not count as that.
func (r *reset) isGivenUp(volume string) bool {
	return slices.ContainsFunc(r.pick((*target).isTree), func(t *target) bool {
		isInner := slices.ContainsFunc(r.targets, func(outer *target) bool { return outer.isTree() && within(path.Dir(t.real), outer.real) })
		return slices.Contains(r.named, t.Path) && (t.real == volume || t.real == path.Dir(volume) && (isInner || slices.Contains(storageDirs, t.Path)))
	})
}

// sourcesOfVolumes returns the paths at which the data of the plan's persistent volumes can be found.
func (r *reset) sourcesOfVolumes(table []mount.Mount) (sources []string) {
	others := map[[2]uint32][]mount.Mount{}
	for _, m := range table {
		if device := [2]uint32{m.Major, m.Minor}; !r.mountPoints[m.Path] && !podVolume.MatchString(m.Path) {
			others[device] = append(others[device], m)
		}
	}
	for _, m := range table {
		if !r.mountPoints[m.Path] || !podVolume.MatchString(m.Path) || ephemeral.MatchString(m.Path) {
			continue
		}
		for _, disk := range others[[2]uint32{m.Major, m.Minor}] {
			if source := path.Join(disk.Path, strings.TrimPrefix(m.FSRoot, disk.FSRoot)); within(m.FSRoot, disk.FSRoot) && !strings.HasSuffix(m.FSRoot, "//deleted") {
				sources = append(sources, source)
			}
		}
		if image := read(fmt.Sprintf("/sys/dev/block/%d:%d/loop/backing_file", m.Major, m.Minor)); image != "" {
			sources = append(sources, strings.TrimSuffix(image, "\n"))
		}
	}
	return sources
}

// refuseMissedVolumes keeps a profile from calling a node clean whose pods have their directories elsewhere.
func (r *reset) refuseMissedVolumes(ctx context.Context, table []mount.Mount) (refused error) {
	settled := slices.Clone(r.kept)
	for _, t := range r.pick((*target).isTree) {
		settled = append(settled, t.real)
	}
	// A directory that is bound from a disk shows each volume under both paths.
	owners, isSettled := map[mount.Mount][]string{}, map[mount.Mount]bool{}
	for _, m := range table {
		if match := podVolume.FindStringSubmatch(m.Path); match != nil {
			owner := cmp.Or(match[1:]...)
			volume := mount.Mount{Path: m.Path[len(path.Dir(owner)):], Major: m.Major, Minor: m.Minor, FSRoot: m.FSRoot}
			owners[volume], isSettled[volume] = append(owners[volume], owner), isSettled[volume] || withinAny(m.Path, settled)
			if path.Base(path.Dir(owner)) == "pods" {
				r.watch(kubeletKeys, path.Dir(path.Dir(owner))+"/pki")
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
