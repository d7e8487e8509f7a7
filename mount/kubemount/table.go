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
	"time"

	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/mount"
)

// This file builds the mount table that the adapter's List returns. mount-utils lists mounts without
// IDs, parents or peer groups. So a mount that the kernel also lists is taken from the kernel's table.
// A mount that only the mounter lists becomes a "synthetic" entry, whose ID, parent and device number
// are invented here.

// unwrap returns the mounter inside any SafeFormatAndMount wrappers around m, or else m itself.
// SafeFormatAndMount forwards all the methods that this package calls.
func unwrap(m mountutils.Interface) mountutils.Interface {
	for {
		outer, isWrapper := m.(*mountutils.SafeFormatAndMount)
		if !isWrapper || outer == nil {
			return m
		}
		m = outer.Interface
	}
}

// isStockMounter reports whether m is the mounter that mountutils.New returns, possibly inside a
// SafeFormatAndMount. A type that embeds either of them is not, since it may override Unmount.
func isStockMounter(m mountutils.Interface) bool {
	_, is := unwrap(m).(*mountutils.Mounter)
	return is
}

// listMounts returns the mount table for the adapter's mounter. That depends on the mounter:
//
//   - For the stock mounter, it is the kernel's table.
//   - For a test double that lists none of the real mounts, it is built from the mounter's list alone.
//   - For any other mounter, it is the kernel's table plus the mounts that only the mounter lists.
func (a adapter) listMounts(ctx context.Context, q mount.Query) ([]mount.Mount, error) {
	if isStockMounter(a.inner) {
		return mount.System().List(ctx, q)
	}
	points, err := a.inner.List()
	if err != nil {
		return nil, err
	}
	points = slices.Clone(points) // FakeMounter returns its internal slice, which must not be reordered
	fake, isFake := a.inner.(*mountutils.FakeMounter)
	switch {
	case !isFake && len(points) == 0 && runtime.GOOS == "windows":
		// On Windows the stock mounter always lists nothing, and this may be a wrapper around it. An empty
		// list must not be taken to mean that nothing is mounted.
		return nil, errors.ErrUnsupported
	case !kernel.Supported, isFake && fake.UnmountFunc == nil:
		// Either there is no kernel table to read, or the mounter cannot unmount anything real: a
		// FakeMounter can do that only through its UnmountFunc.
		return a.fakeTable(ctx, points), nil
	}
	actual, err := mount.System().List(contextWithoutValues{parent: ctx}, q)
	if err != nil {
		return nil, err
	}
	onlyListed, listsKernelMount := withoutKernelMounts(points, actual, q.Root)
	switch {
	case !isFake && slices.ContainsFunc(points, isProc):
		// A mounter that lists /proc may be working on this machine, so the kernel's mounts count too.
		onlyListed = withoutMainThreadMounts(onlyListed)
	case !listsKernelMount:
		// The mounter lists no real mount under the root, so the kernel's mounts are left alone.
		return a.fakeTable(ctx, points), nil
	}
	// The zero Fake declares that this mounter is not a fake, and acts on the machine's mounts.
	unmount.DeclareFake(ctx, unmount.Fake{})
	// Drop the synthetic mounts above the root, which would appear to hide the kernel's mounts below it.
	onlyListed = slices.DeleteFunc(onlyListed, func(point mountutils.MountPoint) bool {
		return pathOf(point) != q.Root && mounttree.Within(q.Root, pathOf(point))
	})
	return appendSynthetic(onlyListed, actual), nil
}

// fakeTable returns a table in which all of points are synthetic mounts. If the mounter is a
// FakeMounter, fakeTable also declares it a fake under a name of its own, so that a hung unmount in one
// test does not delay another test that uses the same paths. The caller's path is still resolved on the
// real filesystem.
func (a adapter) fakeTable(ctx context.Context, points []mountutils.MountPoint) []mount.Mount {
	if fake, isFake := a.inner.(*mountutils.FakeMounter); isFake {
		unmount.DeclareFake(ctx, unmount.Fake{Name: fmt.Sprintf("%p", fake)})
	}
	return appendSynthetic(points, nil)
}

// contextWithoutValues has the deadline and cancellation of its parent, but none of the values.
// mount.System's List uses a context value to declare that the call's mounter is not a fake (see
// unmount.DeclareFake). listMounts reads the kernel's table before it knows whether that is true, so it
// hides the value.
type contextWithoutValues struct{ parent context.Context }

func (c contextWithoutValues) Deadline() (time.Time, bool) { return c.parent.Deadline() }
func (c contextWithoutValues) Done() <-chan struct{}       { return c.parent.Done() }
func (c contextWithoutValues) Err() error                  { return c.parent.Err() }
func (contextWithoutValues) Value(any) any                 { return nil }

func isProc(point mountutils.MountPoint) bool { return point.Type == "proc" && point.Path == "/proc" }

// withoutKernelMounts returns the points whose paths have no mount in actual, the kernel's table.
// underRoot reports whether any of the points that it dropped is at or below root.
func withoutKernelMounts(
	points []mountutils.MountPoint, actual []mount.Mount, root string,
) (rest []mountutils.MountPoint, underRoot bool) {
	isActual := make(map[string]bool, len(actual))
	for _, m := range actual {
		isActual[m.Path] = true
	}
	for _, point := range points {
		// Try the path as listed and then decoded, since only some mount-utils versions decode \040.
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

// withoutMainThreadMounts drops the points whose paths are mounted in the main thread's namespace. If
// that namespace's table cannot be read, it drops nothing.
//
// This is for a wrapper around the stock mounter that is called from a thread in another mount
// namespace. Such a mounter unmounts in the calling thread's namespace, but its List reads /proc/mounts,
// which shows the main thread's. It could never unmount the mounts that only the main thread has.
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

// pathOf returns the clean, absolute path of a mount that mount-utils has listed. Up to v0.37, List
// leaves the kernel's escapes in the path, such as \040 for a space. From v0.38 on, List decodes them,
// so a backslash is a real backslash. To handle both, pathOf decodes the path unless a file exists
// under the undecoded name.
func pathOf(point mountutils.MountPoint) string {
	path := point.Path
	if decoded := mounttree.Unescape(path); decoded != path && runtime.GOOS != "windows" {
		if _, err := os.Lstat(path); err != nil {
			path = decoded
		}
	}
	return rootpath.CleanAbs(path)
}

// syntheticIDBit is set in the ID of every synthetic mount. The kernel's mount IDs have 32 bits, so
// the two kinds never collide.
const syntheticIDBit = 1 << 63

// isSynthetic reports whether m is listed only by the mount-utils mounter, and not by the kernel.
func isSynthetic(m mount.Mount) bool { return m.ID&syntheticIDBit != 0 }

// appendSynthetic appends a synthetic mount to table for each of points, and returns the result. The
// mounts are nested by path, because the order of a test fixture says nothing about which came first.
// A mount's ID is a hash of its path and its position in the stack on that path, so that the ID stays
// the same from one List to the next.
func appendSynthetic(points []mountutils.MountPoint, table []mount.Mount) []mount.Mount {
	actual := make([]mounttree.Mount, len(table))
	for i, m := range table {
		actual[i] = mounttree.Mount(m)
	}
	kernelTable := mounttree.NewTable(actual)
	topmostID := map[string]uint64{} // the ID of the latest synthetic mount on each path
	stackHeight := map[string]int{}  // the number of synthetic mounts on each path so far
	// Sorting by path puts every parent before its children.
	slices.SortStableFunc(points, func(a, b mountutils.MountPoint) int { return strings.Compare(pathOf(a), pathOf(b)) })
	for _, point := range points {
		m := mount.Mount{Path: pathOf(point), FSType: point.Type, Source: point.Device, FSRoot: "/"}
		stackHeight[m.Path]++
		m.ID = hash(strconv.Itoa(stackHeight[m.Path])+m.Path) | syntheticIDBit
		// The parent is the nearest synthetic mount at or above the path. If there is none, the parent is
		// the kernel's mount that contains the path.
		for dir := m.Path; ; dir, _ = mounttree.Split(dir) {
			m.ParentID = topmostID[dir]
			if m.ParentID != 0 || dir == "/" {
				break
			}
		}
		if m.ParentID == 0 {
			if containing := kernelTable.MountAt(m.Path); containing != nil {
				m.ParentID = containing.ID
			}
		}
		// Mounts of the same device path, such as /dev/sdb, get the same device number. A plain name such
		// as "tmpfs" does not identify a filesystem, so each such mount gets a number of its own.
		device := m.ID
		if strings.Contains(point.Device, "/") {
			device = hash(point.Device) | syntheticIDBit
		}
		m.Major = uint32(device >> 32)
		m.Minor = uint32(device)
		topmostID[m.Path] = m.ID
		table = append(table, m)
	}
	return table
}

func hash(text string) uint64 {
	h := fnv.New64a()
	h.Write([]byte(text))
	return h.Sum64()
}
