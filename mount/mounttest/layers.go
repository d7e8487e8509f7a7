package mounttest

import (
	"path"
	"slices"

	"github.com/teardown/teardown/internal/mounttree"
)

// Overlay mounts an overlay filesystem on path, and returns m. The layers are its lower, upper and work
// directories, in any order. While the overlay or a bind of it stays mounted, package cleanup refuses to
// delete them, as it refuses to delete the source directory of a [Mounter.Bind].
func (m *Mounter) Overlay(path string, layers ...string) *Mounter {
	return m.setUp(func(ns *namespace) {
		overlay := ns.newFilesystem("overlay")
		for _, layer := range layers {
			ns.addLayer(overlay, mustCleanAbs(layer))
		}
		ns.attach(overlay, mustCleanAbs(path))
	})
}

// A device is the number that all mounts of one filesystem have.
type device struct{ major, minor uint32 }

func (n *node) device() device { return device{n.info.Major, n.info.Minor} }

// A place names a file by its filesystem and its path in there, which no later mount or unmount changes.
type place struct {
	device device
	dentry string
}

// placeOf returns the place of a path that lies on n.
func (n *node) placeOf(path string) place {
	return place{n.device(), mounttree.Rebase(path, n.info.Path, n.info.FSRoot)}
}

// addLayer records that the directory at path is a layer of overlay.
func (ns *namespace) addLayer(overlay *node, path string) {
	n, _ := ns.lookup(path)
	for n.device() == overlay.device() && n.parent != nil { // An overlay may be mounted over its own layer.
		n = n.parent
	}
	if ns.layers == nil {
		ns.layers = map[device][]place{}
	}
	ns.layers[overlay.device()] = append(ns.layers[overlay.device()], n.placeOf(path))
}

// loadLayers records the layers that Parse has read, by mount ID.
//
// containerd gives relative paths for an image with many layers, starting in a directory that the table
// does not name. So each directory above the mount point or above an absolute layer is tried. A wrong
// guess does no harm unless it exists on disk.
func (ns *namespace) loadLayers(byID map[uint64][]string) {
	for _, n := range ns.nodes {
		layers := byID[n.info.ID]
		if len(layers) == 0 || ns.layers[n.device()] != nil {
			continue
		}
		starts := slices.Collect(mounttree.Upward(path.Dir(n.info.Path)))
		if i := slices.IndexFunc(layers, path.IsAbs); i >= 0 {
			starts = slices.AppendSeq(starts, mounttree.Upward(path.Dir(path.Clean(layers[i]))))
		}
		for _, layer := range layers {
			if path.IsAbs(layer) {
				ns.addLayer(n, path.Clean(layer))
				continue
			}
			for _, start := range starts {
				ns.addLayer(n, path.Join(start, layer))
			}
		}
	}
}
