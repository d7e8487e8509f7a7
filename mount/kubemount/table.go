package kubemount

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"

	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/mount"
)

// unwrap looks through SafeFormatAndMount, which passes every call that matters here on.
func unwrap(m mountutils.Interface) mountutils.Interface {
	for {
		outer, isWrapper := m.(*mountutils.SafeFormatAndMount)
		if !isWrapper || outer == nil {
			return m
		}
		m = outer.Interface
	}
}

func isStockMounter(m mountutils.Interface) bool {
	_, is := unwrap(m).(*mountutils.Mounter)
	return is
}

// listMounts takes a mount from the kernel where that has it, since the mounter's List has no IDs.
// Whatever else the mounter lists is made up, and counts all the same.
func (a adapter) listMounts(ctx context.Context, q mount.Query) ([]mount.Mount, error) {
	if isStockMounter(a.inner) {
		return mount.System().List(ctx, q)
	}
	points, err := a.inner.List()
	if err != nil {
		return nil, err
	}
	points = slices.Clone(points) // FakeMounter returns its own slice
	fake, isFake := a.inner.(*mountutils.FakeMounter)
	switch {
	case !isFake && len(points) == 0 && runtime.GOOS == "windows":
		return nil, errors.ErrUnsupported // the real one, wrapped, never lists anything there
	case !kernel.Supported, isFake && fake.UnmountFunc == nil:
		return a.fakeTable(ctx, points), nil
	}
	actual, err := mount.System().List(contextWithoutValues{ctx}, q)
	if err != nil {
		return nil, err
	}
	rest, namesActual := withoutKernelMounts(points, actual, q.Root)
	switch {
	case !isFake && slices.ContainsFunc(points, isProc):
		// It may work on this machine, so the kernel's mounts are its business too.
		rest = withoutMainThreadMounts(rest)
	case !namesActual:
		return a.fakeTable(ctx, points), nil
	}
	unmount.DeclareFake(ctx, unmount.Fake{})
	// A made-up mount above the root would hide the kernel's.
	return appendSynthetic(slices.DeleteFunc(rest, func(point mountutils.MountPoint) bool {
		return pathOf(point) != q.Root && mounttree.Within(q.Root, pathOf(point))
	}), actual), nil
}

// fakeTable makes up the whole table. A FakeMounter that names none of the kernel's mounts says that it is
// a fake, so that its hung unmount holds up no other test. Its paths are resolved all the same.
func (a adapter) fakeTable(ctx context.Context, points []mountutils.MountPoint) []mount.Mount {
	if fake, isFake := a.inner.(*mountutils.FakeMounter); isFake {
		unmount.DeclareFake(ctx, unmount.Fake{Name: fmt.Sprintf("%p", fake)})
	}
	return appendSynthetic(points, nil)
}

// contextWithoutValues keeps a read of the kernel's table from saying that the mounter is the machine's.
type contextWithoutValues struct{ context.Context }

func (contextWithoutValues) Value(any) any { return nil }

func isProc(point mountutils.MountPoint) bool { return point.Type == "proc" && point.Path == "/proc" }

// withoutKernelMounts returns the points at whose paths the kernel has no mount, and reports whether
// any of the others is under root.
func withoutKernelMounts(points []mountutils.MountPoint, actual []mount.Mount, root string) (rest []mountutils.MountPoint, underRoot bool) {
	isActual := make(map[string]bool, len(actual))
	for _, m := range actual {
		isActual[m.Path] = true
	}
	for _, point := range points {
		path := rootpath.CleanAbs(point.Path)
		if !isActual[path] {
			path = mounttree.Unescape(path)
		}
		if !isActual[path] {
			rest = append(rest, point)
		} else if mounttree.Within(path, root) {
			underRoot = true
		}
	}
	return rest, underRoot
}

// withoutMainThreadMounts is for a wrapper round the real mounter, called in another namespace.
// It unmounts there, but lists the main thread's mounts. If those cannot be read, all count.
func withoutMainThreadMounts(points []mountutils.MountPoint) []mountutils.MountPoint {
	if len(points) == 0 {
		return nil
	}
	mainThreads, _ := new(mountutils.Mounter).List()
	isTheirs := map[string]bool{}
	for _, point := range mainThreads {
		isTheirs[point.Path] = true
	}
	return slices.DeleteFunc(points, func(point mountutils.MountPoint) bool { return isTheirs[point.Path] })
}

// pathOf decodes the \040 that List leaves in up to v0.37. From v0.38 on a
// backslash is a backslash, which a path that exists as it stands shows.
func pathOf(point mountutils.MountPoint) string {
	path := point.Path
	if decoded := mounttree.Unescape(path); decoded != path && runtime.GOOS != "windows" {
		if _, err := os.Lstat(path); err != nil {
			path = decoded
		}
	}
	return rootpath.CleanAbs(path)
}

// syntheticIDBit marks the IDs that are not the kernel's, which have 32 bits.
const syntheticIDBit = 1 << 63

func isSynthetic(m mount.Mount) bool { return m.ID&syntheticIDBit != 0 }

// appendSynthetic adds the points to a table. They nest by path, since the order of a
// fixture means nothing, and their IDs stay the same from one List to the next.
func appendSynthetic(points []mountutils.MountPoint, table []mount.Mount) []mount.Mount {
	actual := make([]mounttree.Mount, len(table))
	for i, m := range table {
		actual[i] = mounttree.Mount(m)
	}
	linked, top, layers := mounttree.NewTable(actual), map[string]uint64{}, map[string]int{}
	slices.SortStableFunc(points, func(a, b mountutils.MountPoint) int { return strings.Compare(pathOf(a), pathOf(b)) })
	for _, point := range points {
		m := mount.Mount{Path: pathOf(point), FSType: point.Type, Source: point.Device, FSRoot: "/"}
		layers[m.Path]++
		m.ID = hash(strconv.Itoa(layers[m.Path])+m.Path) | syntheticIDBit
		for dir := m.Path; ; dir, _ = mounttree.Split(dir) {
			if m.ParentID = top[dir]; m.ParentID != 0 || dir == "/" {
				break
			}
		}
		if m.ParentID == 0 {
			if holder := linked.MountAt(m.Path); holder != nil {
				m.ParentID = holder.ID
			}
		}
		device := m.ID
		if strings.Contains(point.Device, "/") { // not a name such as "tmpfs", which all share
			device = hash(point.Device) | syntheticIDBit
		}
		m.Major, m.Minor = uint32(device>>32), uint32(device)
		top[m.Path], table = m.ID, append(table, m)
	}
	return table
}

func hash(text string) uint64 {
	h := fnv.New64a()
	h.Write([]byte(text))
	return h.Sum64()
}
