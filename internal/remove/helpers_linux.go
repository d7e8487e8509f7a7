package remove

import (
	"slices"

	"github.com/teardown/teardown/internal/sys"
)

// maxHelpers is not tied to the cores, because rmdir mostly waits for the disk. On
// two cores 15 were no faster. Each walker holds at most seven descriptors.
const maxHelpers = 7

// allHelpers bounds the threads that concurrent removals add to the process.
var allHelpers = make(chan struct{}, 16)

// recruit starts a helper on the current directory if subdirectories are waiting.
func (w *walker) recruit() {
	d := w.at
	d.mu.Lock()
	waiting := len(d.subdirs)
	d.mu.Unlock()
	if waiting == 0 || w.DryRun || w.inCopy || !w.hire() {
		return
	}
	fd, err := sys.Dup(d.fd)
	if err != nil {
		w.dismiss()
		return
	}
	helper := w.newWalker(d, fd, slices.Clone(w.path))
	d.helpers.Add(1)
	w.pool.Go(helper.help)
}

// help leaves the work to the walker that recruited it if it is not in the view.
func (w *walker) help(viewErr error) {
	defer w.base.helpers.Done()
	defer w.dismiss()
	defer sys.Close(w.baseFD)
	for viewErr == nil && !w.stopped() {
		name, ok := w.base.next()
		if !ok {
			return
		}
		w.removeTree(name)
	}
}

func (r *round) hire() bool {
	if r.helpers.Add(1) <= maxHelpers {
		select {
		case allHelpers <- struct{}{}:
			return true
		default:
		}
	}
	r.helpers.Add(-1)
	return false
}

func (r *round) dismiss() {
	<-allHelpers
	r.helpers.Add(-1)
}
