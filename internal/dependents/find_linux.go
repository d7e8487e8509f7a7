package dependents

import (
	"cmp"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// A finder holds the state of one call to Find.
type finder struct {
	task     *worker.Task
	tree     *mounttree.Tree
	resolver *pathResolver
	found    []Dependent
	err      error // the first failure to read /sys or to examine a file
}

// Find checks every mount in the mount table, listing.All, and returns those whose data is stored in
// one of the tree's roots (the directories to be deleted). It skips the mounts that are certain to be
// unmounted before the deletion. tree must have been built from listing. If Find returns an error,
// the result may be incomplete.
func Find(t *worker.Task, tree *mounttree.Tree, listing kernel.Listing) (Result, error) {
	f := finder{task: t, tree: tree, resolver: &pathResolver{task: t, tree: tree, mounts: listing.All}}
	var loops []loopDevice
	// Check the machine's loop devices only if the listing is the kernel's mount table. Overlays is
	// nil in a listing that came from a custom mounter.
	if listing.Overlays != nil {
		loops = f.loopsInRoots()
	}
	for i := range listing.All {
		m := &listing.All[i]
		if n := tree.Table.Node(m.ID); n != nil && n.IsUnmountedUnderRoot() {
			continue
		}
		f.add(m, Source, tree.SourceOf(m))
		for _, loop := range loops {
			if loop.isUsedBy(m) {
				f.add(m, BackingFile, loop.entry)
			}
		}
		switch {
		case m.FSType == "overlay":
			f.addLayers(m, listing.Overlays[m.ID])
		case m.IsFileBacked():
			f.add(m, BackingFile, f.resolver.entryInRoot(m.Source))
		case strings.HasPrefix(m.FSType, "fuse") && path.IsAbs(m.Source):
			// FUSE servers such as squashfuse and gocryptfs give their backing file or directory as
			// the mount's source. mergerfs gives several directories, separated by colons.
			for source := range strings.SplitSeq(m.Source, ":") {
				f.add(m, BackingFile, f.resolver.entryInRoot(source))
			}
		}
	}
	return Result{Found: f.found, Provisional: f.resolver.crossedPendingUnmount}, cmp.Or(f.err, f.resolver.err, t.Ctx.Err())
}

// A loopDevice is a loop device whose backing file lies in a root.
type loopDevice struct {
	stack sys.BlockStack // the loop device, its partitions, and the devices built on them
	entry string         // the path of the backing file, starting with the root's path
}

// isUsedBy reports whether m is a filesystem on one of the devices in l.stack, or a bind mount of
// the node of such a device. Kubernetes publishes a raw block volume as such a bind mount. A bind
// of /dev/loop0 appears in the mount table as a devtmpfs mount whose root is "/loop0".
func (l loopDevice) isUsedBy(m *mounttree.Mount) bool {
	return l.stack.Holds(m) || m.FSType == "devtmpfs" && l.stack.Nodes["/dev"+m.FSRoot]
}

// loopsInRoots returns the machine's loop devices whose backing files lie in a root.
func (f *finder) loopsInRoots() (loops []loopDevice) {
	files, err := sys.LoopFiles()
	f.err = cmp.Or(f.err, err)
	for name, file := range files {
		if entry := f.resolver.entryInRoot(file); entry != "" {
			stack, err := sys.StackOn(name)
			loops = append(loops, loopDevice{stack, entry})
			f.err = cmp.Or(f.err, err)
		}
	}
	return loops
}

// add records that m depends on entry, the path of a file or directory in a root. It records nothing
// if entry is "", if the file does not exist, or if the removal could not reach the file anyway.
func (f *finder) add(m *mounttree.Mount, role Role, entry string) {
	switch {
	case entry == "":
		return
	case f.tree.EntryAt(entry) == entry:
		// No mount hides the entry, so it can be examined through its path.
		_, notDir, mayExist := f.stat(entry)
		if !mayExist {
			return
		}
		if notDir && role == Source {
			role = SourceFile
		}
	case f.tree.Table.MountAt(entry).Stays:
		// The entry is hidden under a mount that will stay mounted. The removal stops at that mount,
		// and so never reaches the entry.
		return
	}
	n := f.tree.Table.Node(m.ID)
	f.found = append(f.found, Dependent{Mount: *m, MayBeUnmounted: n != nil && n.MayBeUnmounted(), Entry: entry, Role: role})
}

// stat returns the creation time of the file at path (0 if unknown), and whether the file is
// something other than a directory. mayExist is false only if the file is known to be missing. A file
// that cannot be examined is assumed to exist, so that it stays protected.
func (f *finder) stat(path string) (birthTime int64, notDir, mayExist bool) {
	f.task.NoteProgress()
	fd, err := sys.OpenPathAbs(path)
	if err == nil {
		defer sys.Close(fd)
		_, birthTime, notDir, err = sys.UniqueMountIDAndBirthTime(fd)
	}
	switch err {
	case nil:
		return birthTime, notDir, true
	case unix.ENOENT, unix.ENOTDIR, unix.ELOOP:
		return 0, false, false
	case unix.EACCES:
		// Lack of permission does not fail the search. The file is assumed to exist.
	default:
		f.err = cmp.Or(f.err, err)
	}
	return 0, false, true
}

// addLayers records each lower, upper or work directory of the overlay m that lies in a root. options
// is the overlay's option string from the mount table.
func (f *finder) addLayers(m *mounttree.Mount, options string) {
	upper, layers := parseLayers(options)
	upper = f.resolver.locate(upper, m.Path)
	before := len(f.found)
	for _, layer := range layers {
		f.add(m, Layer, f.resolver.entryInRoot(layer, upper, m.Path))
	}
	if len(f.found) > before && f.layersAreInAnotherNamespace(m, upper) {
		f.found = f.found[:before]
	}
}

// layersAreInAnotherNamespace reports whether the overlay m is the filesystem mounted on "/", and its
// layer paths name unrelated directories in this mount namespace. upper is the directory that the
// overlay's upperdir option leads to in this namespace.
//
// That happens in a container that runs its own containerd. The container's "/" is an overlay whose
// options name host paths such as /var/lib/containerd/.../12/fs, and the inner containerd may have
// created the same path inside the container. An overlay's root directory has the creation time of
// the real upper directory, so a different creation time shows that upper is another directory.
func (f *finder) layersAreInAnotherNamespace(m *mounttree.Mount, upper string) bool {
	slash := f.tree.Table.MountAt("/")
	isMountedOnSlash := slash != nil && slash.FSRoot == "/" && slash.Major == m.Major && slash.Minor == m.Minor
	if upper == "" || !isMountedOnSlash {
		return false
	}
	slashBirthTime, _, _ := f.stat("/")
	upperBirthTime, _, _ := f.stat(upper)
	return slashBirthTime != 0 && upperBirthTime != 0 && slashBirthTime != upperBirthTime
}

// parseLayers parses an overlay's option string from the mount table. It returns the path of the
// upper directory, and the paths of all lower, upper and work directories. The kernel shows each path
// as it was given to mount(2), so a path may be relative or contain symlinks.
func parseLayers(options string) (upper string, all []string) {
	for option := range strings.SplitSeq(options, ",") {
		key, value, _ := strings.Cut(option, "=")
		value = mounttree.Unescape(value)
		switch key {
		case "lowerdir+", "datadir+":
			all = append(all, value)
		case "lowerdir":
			all = append(all, strings.Split(unquoteList.Replace(value), "\x00")...)
		case "upperdir":
			upper = unquotePath.Replace(value)
			all = append(all, upper)
		case "workdir":
			all = append(all, unquotePath.Replace(value))
		}
	}
	return upper, all
}

// In the overlay options lowerdir, upperdir and workdir, a backslash quotes a colon, a comma or
// another backslash. The options lowerdir+ and datadir+ have no such quoting.
var (
	// unquotePath removes the quoting backslashes from a single path.
	unquotePath = strings.NewReplacer(`\\`, `\`, `\`, "")
	// unquoteList removes the quoting backslashes from a colon-separated list of paths. It replaces
	// each separating colon with a NUL byte, which no path can contain, for the caller to split at.
	unquoteList = strings.NewReplacer(`\\`, `\`, `\:`, ":", `\`, "", ":", "\x00")
)
