package mounttest

// This file takes the place of internal/survey: it tells package cleanup what deleting its roots would
// harm among the fake's mounts. Package cleanup then decides and reports as it does for the kernel's.

import (
	"context"
	"errors"
	"path"
	"slices"
	"strings"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
	"github.com/teardown/teardown/internal/survey"
	"github.com/teardown/teardown/internal/worker"
)

// survey answers a request for either the Dependents or the Entries.
func (m *Mounter) survey(ctx context.Context, pool *worker.Pool, request survey.Request) (*survey.Report, error) {
	d := &disk{ctx: ctx, pool: pool, seen: map[string]file{}}
	report := &survey.Report{Entries: map[string]survey.Finding{}}
	table := mounttree.NewTable(request.Listing.All)
	for _, root := range request.Roots {
		if request.Dependents {
			report.Dependents = append(report.Dependents, m.dependents(d, root, table)...)
		} else {
			m.addHeldEntries(d, root.Path, report.Entries)
		}
	}
	return report, d.err
}

// addHeldEntries adds the entries of root that were given to HoldElsewhere.
func (m *Mounter) addHeldEntries(d *disk, root string, entries map[string]survey.Finding) {
	m.mu.Lock()
	held := slices.Clone(m.ns.elsewhere)
	n, _ := m.ns.lookup(root)
	containing := mounttree.Mount(n.info)
	m.mu.Unlock()
	for _, e := range held {
		f := d.lookUp(pathOn(&containing, e.place))
		if entry := d.entryOf(root, f.path); entry != "" && f.exists {
			found := entries[entry]
			found.Add(survey.Finding{Holders: []survey.Holder{e.holder}})
			entries[entry] = found
		}
	}
}

// dependents returns the mounts of table that store their data in root.
func (m *Mounter) dependents(d *disk, root survey.Root, table *mounttree.Table) (found []survey.Dependent) {
	containing := &mounttree.Mount{Path: "/", FSRoot: "/"} // for a table that has no line for "/"
	listed := table.Node(root.MountID)
	if listed != nil {
		containing = &listed.Mount
	}
	for n := range table.Nodes() {
		backings, holders := m.backingsOf(n)
		for _, b := range backings {
			f := d.lookUp(pathOn(containing, b.place))
			dependent := survey.Dependent{Entry: d.entryOf(root.Path, f.target), Role: b.role, Mount: n, IsOwn: true}
			dependent.IsHidden = dependent.Entry != "" && table.MountAt(dependent.Entry) != listed
			dependent.Users.Holders = []survey.Holder{{How: survey.HowMount, Device: n.Path}}
			switch {
			case dependent.Entry == "", !f.exists && !dependent.IsHidden:
				continue
			case b.role != survey.Source:
			case dependent.Entry == root.Path: // A bind of the whole root counts only while it is used.
				if n == listed || len(holders) == 0 {
					continue
				}
				dependent.Users.Add(survey.Finding{Holders: holders})
			case f.isFile:
				dependent.Role = survey.SourceFile
			}
			if link := d.entryOf(root.Path, f.path); link != "" && f.path != f.target {
				dependent.Links = []string{link}
			}
			found = append(found, dependent)
		}
	}
	return found
}

// A backing is a place that holds some of a mount's data.
type backing struct {
	place
	role survey.Role
}

// backingsOf returns where n stores its data, and the holders that Hold has put on it.
func (m *Mounter) backingsOf(n *mounttree.Node) ([]backing, []survey.Holder) {
	m.mu.Lock()
	defer m.mu.Unlock()
	own := device{n.Major, n.Minor}
	backings := []backing{{place{own, n.FSRoot}, survey.Source}}
	for _, layer := range m.ns.layers[own] {
		backings = append(backings, backing{layer, survey.Layer})
	}
	if n.IsFileBacked() || strings.HasPrefix(n.FSType, "fuse") {
		for source := range strings.SplitSeq(n.Source, ":") {
			if source = path.Clean(source); path.IsAbs(source) {
				containing, _ := m.ns.lookup(source)
				backings = append(backings, backing{containing.placeOf(source), survey.BackingFile})
			}
		}
	}
	return backings, slices.Clone(m.ns.holders[n.Path])
}

// pathOn returns the path at which the mount on shows p, or "" if it does not. A mount that Parse had to
// make up has no device number, and may be of any filesystem.
func pathOn(on *mounttree.Mount, p place) string {
	if own := (device{on.Major, on.Minor}); own != p.device && own != (device{}) || !mounttree.Within(p.dentry, on.FSRoot) {
		return ""
	}
	return mounttree.Rebase(p.dentry, on.FSRoot, on.Path)
}

// A disk looks up the real files for one survey. They are about to be deleted, so their symlinks count.
type disk struct {
	ctx  context.Context
	pool *worker.Pool
	seen map[string]file
	err  error // set if a lookup was interrupted
}

// A file is what a path leads to on disk.
type file struct {
	path   string // with the symlinks resolved in all elements but the last
	target string // and in the last too
	exists bool
	isFile bool // the target is no directory
}

// lookUp returns the zero file for "". A path that cannot be examined is assumed to exist as it is given.
func (d *disk) lookUp(given string) file {
	f, isKnown := d.seen[given]
	switch {
	case isKnown, given == "":
		return f
	case given == "/":
		return file{path: "/", target: "/", exists: true}
	}
	// Most paths of a real node's table are missing here, and the first missing directory settles them.
	dir, name := mounttree.Split(given)
	parent := d.lookUp(dir)
	f.path = path.Join(parent.target, name)
	f.target = f.path
	if parent.exists && d.err == nil {
		found, err := rootpath.Resolve(d.ctx, d.pool, f.path, rootpath.Rules{Follow: true, Deletes: true})
		found.Close()
		if f.exists = err != nil || !found.Missing; err == nil {
			f.target, f.isFile = found.Path, found.NotDir
		} else if d.ctx.Err() != nil || errors.Is(err, fault.ErrInFlight) {
			d.err = err
		}
	}
	d.seen[given] = f
	return f
}

// entryOf returns a resolved path so that it starts with root, or "" if it is outside root.
func (d *disk) entryOf(root, resolved string) string {
	if resolved == "" || !mounttree.Within(resolved, d.lookUp(root).path) {
		return ""
	}
	return mounttree.Rebase(resolved, d.lookUp(root).path, root)
}
