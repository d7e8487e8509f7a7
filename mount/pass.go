package mount

import (
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// kernelLanes is how many unmounts run at once. Each waits for an RCU grace period,
// which concurrent ones share. On two cores 16 beat 4 by a quarter, and 64 gained no more.
const kernelLanes = 16

// A pass takes down as much of one look's tree as it can. A mount is tried as
// soon as its children and whatever hid it have gone.
type pass struct {
	*run
	lanes   int
	ready   []try
	active  []*flight // launched by this pass and not slow yet, oldest first
	mine    map[*flight]bool
	changed bool

	childrenGone map[*mounttree.Node]int
	hides        map[*mounttree.Node][]*mounttree.Node
	awaitingCut  map[*mounttree.Node][]try
	isCut        map[*mounttree.Node]bool
	nextCut      int // where in the tree's Enclosures to look first
}

// pass reports whether it tried anything, and whether the table may have changed.
func (r *run) pass() (tried, changed bool) {
	p := &pass{
		run: r, lanes: kernelLanes, mine: map[*flight]bool{},
		childrenGone: map[*mounttree.Node]int{}, hides: map[*mounttree.Node][]*mounttree.Node{},
		awaitingCut: map[*mounttree.Node][]try{}, isCut: map[*mounttree.Node]bool{},
	}
	if r.other != nil || r.tree.OrderMatters() {
		p.lanes = 1 // for the same calls, and the same result, every time
	}
	p.begin()
	patience := time.NewTimer(worker.Patience)
	defer patience.Stop()
	for p.fillLanes(); len(p.active) > 0; p.fillLanes() {
		tried = true
		patience.Reset(time.Until(p.active[0].started.Add(worker.Patience)))
		select {
		case f := <-r.landed:
			p.follow(f)
		case <-patience.C:
			p.leaveBehind()
		}
	}
	return tried, p.changed
}

func (p *pass) begin() {
	for _, n := range p.tree.Order {
		if n.HiddenBy != nil {
			p.hides[n.HiddenBy] = append(p.hides[n.HiddenBy], n)
		}
	}
	p.offer(p.tree.Leaves())
}

// offer queues the mounts' next tries ahead of the others, which keeps the order
// of List when there is one lane.
func (p *pass) offer(leaves []*mounttree.Node) {
	for _, n := range slices.Backward(leaves) {
		if t, ok := p.decide(p.tree, n); ok {
			p.queue(t)
		}
	}
}

func (p *pass) queue(t try) {
	target, ok := t.node.CutFor()
	if t.mode.Detach || t.mode.Force {
		target, ok = t.node.CutForSubtree()
	}
	switch {
	case !ok:
		p.refuse(t.node, p.uncuttable(t.node))
	case target != nil && !p.isCut[target]:
		p.awaitingCut[target] = append(p.awaitingCut[target], t)
	default:
		p.ready = append(p.ready, t)
	}
}

func (p *pass) fillLanes() {
	for len(p.active) < p.lanes && p.ctx.Err() == nil {
		f := p.next()
		if f == nil {
			return
		}
		p.start(f)
	}
}

// next picks a flight. A cut strands every copy below it, so it is put off until
// there is nothing else to do, and the innermost comes first. Strict isolation
// wants the opposite: no unmount while a cut is due.
func (p *pass) next() *flight {
	cutDue := len(p.awaitingCut) > 0
	held := p.strict && (cutDue || p.cutting())
	if last := len(p.ready) - 1; last >= 0 && !held {
		t := p.ready[last]
		p.ready = p.ready[:last]
		return &flight{tries: []try{t}}
	}
	if !cutDue || len(p.active) > 0 {
		return nil
	}
	for {
		target := p.tree.Enclosures[p.nextCut]
		p.nextCut = (p.nextCut + 1) % len(p.tree.Enclosures)
		if tries := p.awaitingCut[target]; tries != nil {
			delete(p.awaitingCut, target)
			return &flight{cut: target, tries: tries}
		}
	}
}

func (p *pass) cutting() bool { return len(p.active) > 0 && p.active[0].cut != nil }

func (p *pass) start(f *flight) {
	p.launch(f)
	p.active = append(p.active, f)
	p.mine[f] = true
}

// follow takes in a flight's result and queues what that makes possible.
func (p *pass) follow(f *flight) {
	p.land(f)
	p.active = slices.DeleteFunc(p.active, func(other *flight) bool { return other == f })
	p.changed = p.changed || p.probed || !errors.Is(f.err, syscall.EBUSY)
	mine := p.mine[f]
	delete(p.mine, f)
	switch {
	case !mine || f.err != nil:
	case f.cut != nil:
		p.isCut[f.cut] = true
		p.ready = append(p.ready, slices.Concat(f.tries, p.awaitingCut[f.cut])...)
		delete(p.awaitingCut, f.cut)
	default:
		p.offer(p.freedBy(f.tries[0].node))
	}
}

func (p *pass) freedBy(gone *mounttree.Node) (leaves []*mounttree.Node) {
	for _, hidden := range p.hides[gone] {
		leaves = hidden.Leaves(leaves)
	}
	if parent := gone.Parent; parent != nil && parent.Taken() {
		if p.childrenGone[parent]++; p.childrenGone[parent] == len(parent.Children) {
			leaves = append(leaves, parent)
		}
	}
	return leaves
}

// leaveBehind frees the lane of the oldest flight, which goes on by itself. Its
// mount may have left the table already.
func (p *pass) leaveBehind() {
	p.emit(InFlight, p.active[0].mount(), nil)
	p.active = p.active[1:]
	p.changed, p.failed = true, true
}
