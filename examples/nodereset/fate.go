package main

import (
	"context"
	"path"
	"slices"
	"strings"

	"github.com/teardown/teardown/mount"
)

// mounts are the node's mounts, as of the plan.
type mounts struct {
	all   []mount.Mount
	on    map[string]mount.Mount      // the newest on each mount point
	going map[string]bool             // the mount points that the plan unmounts
	disks map[[2]uint32][]mount.Mount // the others, by filesystem, except for pods' volumes
}

func (r *reset) readMounts(ctx context.Context) (err error) {
	r.mounts = mounts{on: map[string]mount.Mount{}, going: map[string]bool{}, disks: map[[2]uint32][]mount.Mount{}}
	for _, t := range r.targets {
		for _, m := range t.plan.Unmount {
			r.mounts.going[m.Path] = true
		}
	}
	r.mounts.all, err = mount.System().List(ctx, mount.Query{Root: "/"})
	for _, m := range r.mounts.all {
		if r.mounts.on[m.Path] = m; !r.mounts.going[m.Path] && !podVolume.MatchString(m.Path) {
			r.mounts.disks[[2]uint32{m.Major, m.Minor}] = append(r.mounts.disks[[2]uint32{m.Major, m.Minor}], m)
		}
	}
	return err
}

// holding returns the mount that p is on. Here and below, p has no symlinks.
func (m mounts) holding(p string) mount.Mount {
	if found, isMounted := m.on[p]; isMounted || p == "/" {
		return found
	}
	return m.holding(path.Dir(p))
}

func (r *reset) isUnmounted(p string) bool { return r.mounts.going[r.mounts.holding(p).Path] }

// lostAt returns the path under which the plan deletes the data at p, or "" if that stays. With a bind on
// the way, that need not be p.
func (r *reset) lostAt(p string) string {
	on := r.mounts.holding(p)
	if on.Path == "" && r.deletes(p) { // A chroot's table lacks the mount that the chroot is on.
		return p
	} else if strings.HasSuffix(on.FSRoot, "//deleted") {
		return ""
	}
	inFilesystem := path.Join(on.FSRoot, strings.TrimPrefix(p, on.Path))
	for _, disk := range r.mounts.disks[[2]uint32{on.Major, on.Minor}] {
		alias := path.Join(disk.Path, strings.TrimPrefix(inFilesystem, disk.FSRoot))
		if within(inFilesystem, disk.FSRoot) && r.mounts.holding(alias).ID == disk.ID && r.deletes(alias) {
			return alias
		}
	}
	return ""
}

// deletes asks the plan of the innermost target that holds p.
func (r *reset) deletes(p string) bool {
	holders := slices.DeleteFunc(slices.Clone(r.trees), func(t *target) bool { return !within(p, t.real) })
	return len(holders) > 0 && !withinAny(p, r.kept) &&
		!withinAny(p, slices.MaxFunc(holders, func(a, b *target) int { return len(a.real) - len(b.real) }).plan.Keep)
}
