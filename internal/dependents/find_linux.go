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

type finder struct {
	tree  *mounttree.Tree
	names *names
	found []Dependent
	err   error
}

// Find goes through the whole table of the look that gave the tree.
func Find(t *worker.Task, tree *mounttree.Tree, listing kernel.Listing) (Result, error) {
	f := finder{tree: tree, names: &names{task: t, tree: tree, mounts: listing.All}}
	var loops []loop
	if listing.Overlays != nil { // it is the kernel's table, and no mounter's
		loops = f.loopsInRoots()
	}
	for i := range listing.All {
		m := &listing.All[i]
		if n := tree.Table.Node(m.ID); n != nil && n.MustGo() {
			continue
		}
		f.add(m, Source, tree.SourceOf(m))
		for _, l := range loops {
			// A block volume is a bind of its device's node.
			if l.Holds(m) || m.FSType == "devtmpfs" && l.Nodes["/dev"+m.FSRoot] {
				f.add(m, BackingFile, l.entry)
			}
		}
		switch {
		case m.FSType == "overlay":
			f.addLayers(m, listing.Overlays[m.ID])
		case m.IsFileBacked():
			f.add(m, BackingFile, f.names.entry(m.Source))
		case strings.HasPrefix(m.FSType, "fuse") && path.IsAbs(m.Source): // as of squashfuse, gocryptfs or mergerfs
			for source := range strings.SplitSeq(m.Source, ":") {
				f.add(m, BackingFile, f.names.entry(source))
			}
		}
	}
	return Result{f.found, f.names.passedGoing}, cmp.Or(f.err, f.names.err, t.Ctx.Err())
}

// A loop is a loop device whose backing file is an entry of a root.
type loop struct {
	sys.BlockStack
	entry string
}

func (f *finder) loopsInRoots() (loops []loop) {
	files, err := sys.LoopFiles()
	f.err = cmp.Or(f.err, err)
	for name, file := range files {
		if entry := f.names.entry(file); entry != "" {
			stack, err := sys.StackOn(name)
			loops, f.err = append(loops, loop{stack, entry}), cmp.Or(f.err, err)
		}
	}
	return loops
}

// add notes that m needs an entry, unless that is "" or would not be deleted.
func (f *finder) add(m *mounttree.Mount, role Role, entry string) {
	switch {
	case entry == "":
		return
	case f.tree.EntryAt(entry) == entry:
		_, notDir, exists := f.stat(entry)
		if !exists {
			return
		}
		if notDir && role == Source {
			role = SourceFile
		}
	case f.tree.Table.MountAt(entry).Stays: // another mount hides the entry, and the removal stops at that
		return
	}
	n := f.tree.Table.Node(m.ID)
	f.found = append(f.found, Dependent{*m, n != nil && n.MayGo(), entry, role})
}

// stat gives the time of birth as 0 if that is not known. A file that cannot be looked at may exist.
func (f *finder) stat(path string) (born int64, notDir, exists bool) {
	f.names.task.NoteProgress()
	pin, err := sys.OpenPathAbs(path)
	if err == nil {
		defer sys.Close(pin)
		_, born, notDir, err = sys.UniqueMountIDAndBirthTime(pin)
	}
	switch err {
	case nil:
		return born, notDir, true
	case unix.ENOENT, unix.ENOTDIR, unix.ELOOP:
		return 0, false, false
	case unix.EACCES:
	default:
		f.err = cmp.Or(f.err, err)
	}
	return 0, false, true
}

func (f *finder) addLayers(m *mounttree.Mount, options string) {
	upper, layers := parseLayers(options)
	upper = f.names.locate(upper, m.Path)
	before := len(f.found)
	for _, layer := range layers {
		f.add(m, Layer, f.names.entry(layer, upper, m.Path))
	}
	if len(f.found) > before && f.isOfAnotherNamespace(m, upper) {
		f.found = f.found[:before]
	}
}

// isOfAnotherNamespace is for a container with a containerd of its own. Its / is an overlay of the
// host's /var/lib/containerd/…/12/fs, and that path may exist inside too. An overlay shows the time
// of birth of its upper directory, which tells the two apart.
func (f *finder) isOfAnotherNamespace(m *mounttree.Mount, upper string) bool {
	slash := f.tree.Table.MountAt("/")
	if upper == "" || slash == nil || slash.FSRoot != "/" || slash.Major != m.Major || slash.Minor != m.Minor {
		return false
	}
	shown, _, _ := f.stat("/")
	born, _, _ := f.stat(upper)
	return shown != 0 && born != 0 && shown != born
}

// parseLayers reads an overlay's options. The kernel shows each path as it was given.
func parseLayers(options string) (upper string, all []string) {
	for option := range strings.SplitSeq(options, ",") {
		key, value, _ := strings.Cut(option, "=")
		switch value = mounttree.Unescape(value); key {
		case "lowerdir+", "datadir+":
			all = append(all, value)
		case "lowerdir":
			all = append(all, strings.Split(splitAtColons.Replace(value), "\x00")...)
		case "upperdir":
			upper = unquote.Replace(value)
			all = append(all, upper)
		case "workdir":
			all = append(all, unquote.Replace(value))
		}
	}
	return upper, all
}

// In the options without a plus, a backslash quotes a colon, a comma or another backslash.
var (
	unquote       = strings.NewReplacer(`\\`, `\`, `\`, "")
	splitAtColons = strings.NewReplacer(`\\`, `\`, `\:`, ":", `\`, "", ":", "\x00")
)
