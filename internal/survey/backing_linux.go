package survey

// This file finds the entries of the roots in which each mount stores its data:
//
//	bind mount, or mounted btrfs subvolume       its source directory or file
//	overlayfs                                    its layers: see layers_linux.go
//	filesystem on a loop device, or on anything  the loop device's image
//	  built on one; bind of such a device's node
//	EROFS, eCryptfs or FUSE with a path as       that file or directory
//	  its source

import (
	"iter"
	"path"
	"slices"
	"strings"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
)

// A backing is an entry of a root that holds some of a mount's data.
type backing struct {
	hit   hit
	role  Role
	links []string // as in Dependent.Links
	image *image   // set if the entry is a loop device's image
}

// An image is the file of a loop device, which is or may be in a root.
type image struct {
	loop *loop
	// hits has the image's entries. If only a search can find those, names has the names to search for,
	// and hits only says which queries have to search.
	hits  []hit
	names []string
	// stack has the loop device and the devices that are built on it.
	stack sys.BlockStack
	// isMounted is set once a mount of the stack has been found.
	isMounted bool
}

// findDependents adds to each query the mounts and loop devices that store their data in its roots.
func (r *removal) findDependents() {
	layers := r.findLayers()
	var images []*image
	if !r.isListingOnly {
		images = r.findImages()
	}
	r.survey.eachMount(func(v *view, n *mounttree.Node) {
		backings := r.sourcesOf(n)
		if n.FSType == "overlay" {
			backings = append(backings, layers[v.overlayKey(n)]...)
		}
		for _, im := range images {
			// Kubernetes publishes a raw block volume as a bind of the device's node. A bind of /dev/loop0
			// appears in the table as a devtmpfs mount whose root is "/loop0".
			if r.survey.isStoredOn(n, im.stack) || n.FSType == "devtmpfs" && im.stack.Nodes["/dev"+n.FSRoot] {
				im.isMounted = true
				backings = append(backings, im.backings()...)
			}
		}
		for _, b := range backings {
			if b.hit.root.query.request.Dependents {
				r.judge(v, n, b)
			}
		}
	})
	// A loop device counts even if no table shows what uses it.
	for _, im := range images {
		for _, b := range im.backings() {
			if !im.isMounted && b.hit.root.query.request.Dependents {
				users := Finding{Holders: []Holder{{How: LoopDevice, Device: "/dev/" + im.loop.sysfs.Name}}}
				r.add(candidate{backing: b, dependent: Dependent{Users: users}})
			}
		}
	}
}

// sourcesOf returns the entries that n is a bind of, or that its source names.
func (r *removal) sourcesOf(n *mounttree.Node) (backings []backing) {
	for _, h := range r.roots.on(n, n.Path) {
		backings = append(backings, backing{hit: h, role: Source})
	}
	// Some FUSE servers, such as gocryptfs, give the file or directory that they serve as the source.
	// Several directories may be separated by colons.
	if !n.IsFileBacked() && (!strings.HasPrefix(n.FSType, "fuse") || !path.IsAbs(n.Source)) {
		return backings
	}
	for _, source := range slices.Compact(append(strings.Split(n.Source, ":"), n.Source)) {
		for _, v := range r.survey.hostViews() {
			for _, f := range r.locate(v, source, nil) {
				backings = append(backings, r.backingsAt(f, BackingFile)...)
			}
		}
	}
	return backings
}

// findImages returns the images of the loop devices that are, or may be, in a root.
func (r *removal) findImages() (images []*image) {
	loops := r.survey.identifyLoops()
	for _, l := range loops {
		im := &image{loop: l}
		switch {
		case l.device != 0: // Deleting a device's node loses no data.
		case l.file != nil:
			im.hits = r.hitsAt(l.file.view, l.file.path)
		default:
			im.names = r.survey.imageNames(l)
			im.hits = addHits(nil, slices.DeleteFunc(slices.Clone(r.roots.all), l.isOutside), "/", "/")
		}
		if len(im.hits) > 0 {
			im.stack, _ = r.survey.stackOn(l.sysfs.Name, loops, (*loop).isOn)
			images = append(images, im)
		}
	}
	return images
}

// isOutside reports whether the loop's image is known to be on another filesystem than the root. On btrfs
// and overlayfs, a file has another device number than its mount.
func (l *loop) isOutside(r *root) bool {
	sameNumbers := r.mount != nil && mounttree.IsPlainLocal(r.mount.FSType) && r.mount.FSType != "btrfs"
	return l.hasAnswered() && sameNumbers && deviceOf(r.mount) != l.id.Device
}

func (im *image) backings() (backings []backing) {
	for _, h := range im.hits {
		backings = append(backings, backing{hit: h, role: BackingFile, image: im})
	}
	return backings
}

// locate returns the files in v that a path from a mount's options may mean. It tries the meanings in
// order until one is seen to exist, and includes those before it that could not be examined.
func (r *removal) locate(v *view, given string, near []string) (files []*file) {
	for candidate := range r.meanings(v, given, near) {
		if f := r.survey.lookUp(v, candidate); f != nil {
			files = append(files, f)
			if f.stat != nil {
				break
			}
		}
	}
	return files
}

// meanings yields the absolute paths in v that the given path may mean.
func (r *removal) meanings(v *view, given string, near []string) iter.Seq[string] {
	return func(yield func(string) bool) {
		isOwn := v == r.survey.own
		if path.IsAbs(given) {
			more := yield(given)
			// The path may be a host path that the caller sees under another name. For example, in a pod
			// that has the host's /var/lib bound on /host/var/lib, also try /var/lib/x as /host/var/lib/x.
			for _, n := range r.roots.mountsAbove {
				more = more && (!isOwn || !mounttree.Within(given, n.FSRoot) || yield(mounttree.Rebase(given, n.FSRoot, n.Path)))
			}
			return
		}
		// The path is relative to a working directory that the kernel does not record. containerd and
		// Docker use relative paths to fit many layers into the one page that mount options may fill.
		// They change to the directory that contains all the layers. That is an ancestor of the upper
		// directory or of the mount point, which are in near, or else it may be a root or above one.
		var dirs []string
		for _, nearby := range near {
			dirs = slices.AppendSeq(dirs, mounttree.Upward(nearby))
		}
		if isOwn {
			dirs = append(dirs, r.roots.dirsAbove...)
		}
		for _, dir := range dirs {
			if !yield(dir + "/" + given) {
				return
			}
		}
	}
}

// hitsAt returns the entries that a path without symlinks leads to in v.
func (r *removal) hitsAt(v *view, path string) (hits []hit) {
	n := v.table.MountAt(path)
	if n != nil {
		hits = r.roots.on(n, path)
	}
	// In a chroot the mount is not listed. A table from before the unmount has mounts that have gone.
	if v == r.survey.own && len(hits) == 0 && (n == nil || r.ownIsOld) {
		return r.roots.atPath(path)
	}
	return hits
}

// backingsAt returns a backing for each entry that f is.
func (r *removal) backingsAt(f *file, role Role) (backings []backing) {
	for _, h := range r.hitsAt(f.view, f.path) {
		b := backing{hit: h, role: role}
		for _, link := range f.links {
			for _, linkHit := range r.hitsAt(f.view, link) {
				if linkHit.root.query == h.root.query {
					b.links = append(b.links, linkHit.entry)
				}
			}
		}
		backings = append(backings, b)
	}
	return backings
}

// passesMountOnEntry reports whether the way to f leads through a mount on an entry of a root.
func (r *removal) passesMountOnEntry(f *file) bool {
	passes := func(path string) bool { return len(r.onEntries[f.view.table.MountAt(path)]) > 0 }
	return passes(f.path) || slices.ContainsFunc(f.links, passes)
}
