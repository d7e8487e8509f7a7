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
	"path"
	"slices"
	"strings"

	"github.com/teardown/teardown/internal/mounttree"
)

// A backing is an entry of a root that holds some of a mount's data.
type backing struct {
	hit
	role  Role
	links []string // as in Dependent.Links
	image *image   // set if the entry is a loop device's image
}

// asBackings returns a backing with that role for each of hits.
func asBackings(hits []hit, role Role, im *image) (backings []backing) {
	for _, h := range hits {
		backings = append(backings, backing{hit: h, role: role, image: im})
	}
	return backings
}

// An image is the file of a loop device, which is or may be in a root.
type image struct {
	*loop
	// backings has the image's entries. If only a search can find those, names has the names to search for,
	// and backings only says which queries have to search.
	backings []backing
	names    []string
	// stack has the loop device and the devices that are built on it.
	stack *stack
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
	for _, m := range r.mounts {
		backings := r.sourcesOf(m)
		if m.FSType == "overlay" {
			backings = append(backings, layers[m.overlayKey()]...)
		}
		for _, im := range images {
			// Kubernetes publishes a raw block volume as a bind of the device's node. A bind of /dev/loop0
			// appears in the table as a devtmpfs mount whose root is "/loop0".
			if r.isStoredOn(m, im.stack) || m.FSType == "devtmpfs" && im.stack.nodes["/dev"+m.FSRoot] {
				im.isMounted = true
				backings = append(backings, im.backings...)
			}
		}
		for _, b := range backings {
			if b.query.Dependents {
				r.judge(m, b)
			}
		}
	}
	// A loop device counts even if no table shows what uses it.
	for _, im := range images {
		for _, b := range im.backings {
			if !im.isMounted && b.query.Dependents {
				r.addCandidate(candidate{}, b, im.holder())
			}
		}
	}
}

// sourcesOf returns the entries that m is a bind of, or that its source names.
func (r *removal) sourcesOf(m mount) []backing {
	backings := asBackings(r.hitsOn(m.Node, m.Path), Source, nil)
	// Some FUSE servers, such as gocryptfs, give the file or directory that they serve as the source.
	// Several directories may be separated by colons.
	if !m.IsFileBacked() && (!strings.HasPrefix(m.FSType, "fuse") || !path.IsAbs(m.Source)) {
		return backings
	}
	for _, source := range slices.Compact(append(strings.Split(m.Source, ":"), m.Source)) {
		for _, v := range r.hostViews() {
			for _, f := range r.locate(v, source, nil) {
				backings = append(backings, r.backingsAt(f, BackingFile)...)
			}
		}
	}
	return backings
}

// findImages returns the images of the loop devices that are, or may be, in a root.
func (r *removal) findImages() (images []*image) {
	loops := r.identifyLoops()
	for _, l := range loops {
		im := &image{loop: l}
		var hits []hit
		switch {
		case l.device != 0: // Deleting a device's node loses no data.
		case l.file != nil:
			hits = r.hitsAt(l.file.view, l.file.path)
		default:
			im.names = r.imageNames(l)
			hits = rootsByDir{"/": slices.DeleteFunc(slices.Clone(r.roots), l.isOutside)}.find("/")
		}
		if len(hits) > 0 {
			im.backings, im.stack = asBackings(hits, BackingFile, im), r.stackOn(l.name, loops, (*loop).isOn)
			images = append(images, im)
		}
	}
	return images
}

// imageNames returns the names that the loop's image may have. The last element of the path in /sys is
// always current, unless the image alone was bound into a container. If that container has ended, the
// name is "/", which stands for any.
func (s *survey) imageNames(l *loop) []string {
	names := []string{path.Base(l.path)}
	for _, v := range s.views {
		if v.IsMountPoint(l.path) {
			names = append(names, path.Base(v.MountAt(l.path).FSRoot))
		}
	}
	return names
}

// isOutside reports whether the loop's image is known to be on another filesystem than the root. On btrfs
// and overlayfs, a file has another device number than its mount.
func (l *loop) isOutside(r *root) bool {
	sameNumbers := r.mount != nil && mounttree.IsPlainLocal(r.mount.FSType) && r.mount.FSType != "btrfs"
	return l.hasAnswered() && sameNumbers && deviceOf(r.mount) != l.id.Device
}

// locate returns the files in v that a path from a mount's options may mean. It tries the meanings in
// order until one is seen to exist, and includes those before it that could not be examined.
func (r *removal) locate(v *view, given string, near []string) (files []*file) {
	try := func(path string) (exists bool) {
		f := r.lookUp(v, path)
		if f != nil {
			files = append(files, f)
		}
		return f != nil && f.stat != nil
	}
	if path.IsAbs(given) {
		if try(given) || v != r.own {
			return files
		}
		// The path may be a host path that the caller sees under another name. For example, in a pod
		// that has the host's /var/lib bound on /host/var/lib, also try /var/lib/x as /host/var/lib/x.
		for _, n := range r.mountsAbove {
			if mounttree.Within(given, n.FSRoot) && try(mounttree.Rebase(given, n.FSRoot, n.Path)) {
				break
			}
		}
		return files
	}
	// The path is relative to a working directory that the kernel does not record. containerd and
	// Docker use relative paths to fit many layers into the one page that mount options may fill.
	// They change to the directory that contains all the layers. That is an ancestor of the upper
	// directory or of the mount point, which are in near, or else it may be a root or above one.
	var dirs []string
	for _, nearby := range near {
		dirs = slices.AppendSeq(dirs, mounttree.Upward(nearby))
	}
	if v == r.own {
		dirs = append(dirs, r.dirsAbove...)
	}
	for _, dir := range dirs {
		if try(dir + "/" + given) {
			break
		}
	}
	return files
}

// backingsAt returns a backing for each entry that f is.
func (r *removal) backingsAt(f *file, role Role) (backings []backing) {
	for _, h := range r.hitsAt(f.view, f.path) {
		b := backing{hit: h, role: role}
		for _, link := range f.links {
			for _, linkHit := range r.hitsAt(f.view, link) {
				if linkHit.query == h.query {
					b.links = append(b.links, linkHit.entry)
				}
			}
		}
		backings = append(backings, b)
	}
	return backings
}
