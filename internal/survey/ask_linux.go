package survey

// This file asks overlays for their layers. Asking makes an overlay busy for a moment, and blocks if a
// layer is on a hung server.

import (
	"cmp"
	"fmt"
	"maps"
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

// askOverlays sets the answer of each overlay that gives one. It returns the IDs of the roots' mounts
// on which the answers would show a layer.
func (r *removal) askOverlays(overlays []*overlay) (watched map[uint64]bool) {
	s := r.survey
	if len(overlays) == 0 || r.isListingOnly {
		return nil
	}
	watch, err := s.task.Namespace.WatchLayers()
	if !s.proc.failedOutside(err) && watch != nil {
		defer watch.Close()
		watched = r.watchRoots(watch)
	}
	canList := slices.Contains(slices.Collect(maps.Values(watched)), true)
	hasServer := false
	s.eachMount(func(_ *view, n *mounttree.Node) { hasServer = hasServer || n.IsNetwork() })
	var steps []worker.Step
	for _, o := range overlays {
		tops := o.visibleTops()
		if len(tops) > 0 && len(o.guesses) > 0 {
			steps = append(steps, s.step("birth time", tops, o.askBirthTime))
		}
		if len(tops) > 0 && canList {
			steps = append(steps, s.step("layers", tops, func(pathFD sys.FD) error { return o.askLayers(pathFD, watch, hasServer) }))
		}
	}
	// A layer on a hung server must not hold up every deletion on the machine. But an overlay that gives
	// no answer goes by its paths alone, so give up early only where there is a server that could hang.
	patience := time.Second
	if !hasServer {
		patience = max(patience, s.task.StallTimeout())
	}
	s.runSteps(steps, patience)
	return watched
}

// watchRoots adds the roots' mounts to watch, and returns for each mount ID whether that has worked.
func (r *removal) watchRoots(watch *sys.LayerWatch) map[uint64]bool {
	watched := map[uint64]bool{}
	for _, root := range r.roots.all {
		if _, tried := watched[root.mountID]; tried || root.mount != nil && root.mount.IsNetwork() {
			continue
		}
		watched[root.mountID] = false
		// The root itself may be hidden by a mount that is to be unmounted, so use a directory above it.
		dir := "/"
		if root.mount != nil {
			dir = root.mount.Path
		}
		fd, err := r.survey.openMount(&file{view: r.survey.own, path: dir}, root.mountID)
		if err == nil {
			err = watch.Add(fd, root.mountID)
			fd.Close()
		}
		watched[root.mountID] = !r.survey.proc.failedOutside(err)
	}
	return watched
}

// visibleTops returns the mounts of o's top directory that a path leads to without passing a server.
func (o *overlay) visibleTops() []site {
	return slices.DeleteFunc(slices.Clone(o.mounts), func(m site) bool {
		return m.node.FSRoot != "/" || m.view.table.MountAt(m.node.Path) != m.node || m.node.NearestNetworkAncestor() != nil
	})
}

// openMount returns an O_PATH descriptor of f, and fails with ESTALE if f is not on the mount with that ID.
func (s *survey) openMount(f *file, id uint64) (sys.FD, error) {
	fd, err := s.open(f, unix.O_PATH)
	if err != nil {
		return fd, err
	}
	if found, err := s.task.Namespace.MountID(fd); found != id {
		fd.Close()
		return sys.FD{}, cmp.Or(err, error(unix.ESTALE))
	}
	return fd, nil
}

// step returns a step that calls ask with an O_PATH descriptor of the overlay's top directory, through the
// first of tops that is still mounted. ask owns the descriptor.
func (s *survey) step(name string, tops []site, ask func(pathFD sys.FD) error) worker.Step {
	return worker.Step{Name: fmt.Sprint(name, " of ", deviceOf(tops[0].node)), Run: func(t *worker.Task) error {
		proc := procfs{task: t}
		for _, top := range tops {
			fd, err := s.openMount(&file{view: top.view, path: top.node.Path}, top.node.ID)
			if !proc.failedOutside(err) {
				proc.failedOutside(ask(fd))
				break
			}
		}
		return proc.err
	}}
}

// askBirthTime sets o.answer.birthTime, and closes pathFD.
func (o *overlay) askBirthTime(pathFD sys.FD) error {
	defer pathFD.Close()
	_, birthTime, _, err := sys.UniqueMountIDAndBirthTime(pathFD)
	withResults(func() {
		o.answer.birthTime = birthTime
		o.answer.hasStatus = err == nil
	})
	return err
}

// askLayers sets o.answer.layers, and closes pathFD.
func (o *overlay) askLayers(pathFD sys.FD, watch *sys.LayerWatch, mayBlock bool) error {
	// List through a clone of the mount, so that a read which blocks does not keep the mount busy. That
	// is not done always, because the end of a clone makes every processor pass a grace period.
	if mayBlock {
		if clone, err := sys.CloneMount(pathFD); err == nil {
			pathFD.Close()
			pathFD = clone
		}
	}
	defer pathFD.Close()
	layers, err := watch.LayersOf(pathFD)
	withResults(func() {
		o.answer.layers = layers
		o.answer.listed = err == nil
	})
	return err
}
