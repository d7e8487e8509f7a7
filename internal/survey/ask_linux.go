package survey

// This file asks overlays for their layers. Asking makes an overlay busy for a moment, and blocks if a
// layer is on a hung server.

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// An answer is what the overlay itself has told.
type answer struct {
	// birthTime is that of the top directory, and so of the top layer, if hasStatus is set. It is 0 if
	// that layer's filesystem keeps none.
	birthTime int64
	hasStatus bool
	layers    []sys.Layer
	listed    bool // the kernel was asked for the layers, and nothing failed
}

// askOverlays sets r.watched, and the answer of each overlay that gives one.
func (r *removal) askOverlays(overlays []*overlay) {
	if len(overlays) == 0 || r.isListingOnly {
		return
	}
	watch, err := r.task.Namespace.WatchLayers()
	if !r.failedOutside(err) && watch != nil {
		defer watch.Close()
		r.watchRoots(watch)
	}
	hasServer := slices.ContainsFunc(r.mounts, mount.IsNetwork)
	var steps []worker.Step
	for _, o := range overlays {
		tops := slices.DeleteFunc(slices.Clone(o.mounts), mount.isNoVisibleTop)
		if len(tops) > 0 && len(o.guesses) > 0 {
			steps = append(steps, r.stepOnTop("birth time", tops, o.askBirthTime))
		}
		if len(tops) > 0 && len(r.watched) > 0 {
			steps = append(steps, r.stepOnTop("layers", tops, func(pathFD *sys.FD) error { return o.askLayers(pathFD, watch, hasServer) }))
		}
	}
	// A layer on a hung server must not hold up every deletion on the machine. But an overlay that gives
	// no answer goes by its paths alone, so give up early only where there is a server that could hang.
	patience := time.Second
	if !hasServer {
		patience = max(patience, r.task.StallTimeout())
	}
	r.runSteps(steps, patience)
}

// watchRoots adds the roots' mounts to watch, and to r.watched those for which that has worked.
func (r *removal) watchRoots(watch *sys.LayerWatch) {
	for _, root := range r.roots {
		// The root itself may be hidden by a mount that is to be unmounted, so use a directory above it:
		// the top of the mount that contains it, or "/" in a chroot, which does not list that mount.
		n := cmp.Or(root.mount, &mounttree.Node{Mount: mounttree.Mount{ID: root.MountID, Path: "/"}})
		if r.watched[n.ID] || n.IsNetwork() {
			continue
		}
		fd, err := r.openMount(mount{n, r.own})
		if err == nil {
			err = watch.Add(fd, n.ID)
			fd.Close()
		}
		if !r.failedOutside(err) {
			r.watched[n.ID] = true
		}
	}
}

// isNoVisibleTop reports whether m shows only a subdirectory, is hidden, or lies behind a server.
func (m mount) isNoVisibleTop() bool {
	return m.FSRoot != "/" || m.view.MountAt(m.Path) != m.Node || m.NearestNetworkAncestor() != nil
}

// openMount returns an O_PATH descriptor of m's path, and fails with ESTALE if that is no longer on m.
func (s *survey) openMount(m mount) (sys.FD, error) {
	fd, err := s.openFile(&file{view: m.view, path: m.Path}, unix.O_PATH)
	if err != nil {
		return fd, err
	}
	if found, err := s.task.Namespace.MountID(fd); found != m.ID {
		fd.Close()
		return fd, cmp.Or(err, error(unix.ESTALE))
	}
	return fd, nil
}

// stepOnTop returns a step that calls ask with an O_PATH descriptor of an overlay's top directory, through
// the first of tops that is still mounted. ask may replace the descriptor.
func (s *survey) stepOnTop(name string, tops []mount, ask func(pathFD *sys.FD) error) worker.Step {
	return s.step(fmt.Sprint(name, " of ", deviceOf(tops[0].Node)), func(p *reader) {
		for _, top := range tops {
			if fd, err := s.openMount(top); !p.failedOutside(err) {
				p.failedOutside(ask(&fd))
				fd.Close()
				return
			}
		}
	})
}

// askBirthTime sets o.answer.birthTime.
func (o *overlay) askBirthTime(pathFD *sys.FD) error {
	_, birthTime, _, err := sys.UniqueMountIDAndBirthTime(*pathFD)
	withResults(func() { o.answer.birthTime, o.answer.hasStatus = birthTime, err == nil })
	return err
}

// askLayers sets o.answer.layers.
func (o *overlay) askLayers(pathFD *sys.FD, watch *sys.LayerWatch, mayBlock bool) error {
	// List through a clone of the mount, so that a read which blocks does not keep the mount busy. That
	// is not done always, because the end of a clone makes every processor pass a grace period.
	if mayBlock {
		if clone, err := sys.CloneMount(*pathFD); err == nil {
			pathFD.Close()
			*pathFD = clone
		}
	}
	layers, err := watch.LayersOf(*pathFD)
	withResults(func() { o.answer.layers, o.answer.listed = layers, err == nil })
	return err
}
