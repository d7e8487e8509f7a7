package cleanup

import (
	"cmp"
	"fmt"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/mount"
)

// verify adds nothing to an unmount by the system's mounter, which has verified
// itself. After any other, the kernel and that mounter must both allow the removal.
func (c *call) verify() error {
	if !c.hasMounter() {
		return nil
	}
	return inTurn(c.respectListed, c.verifyWithKernel)
}

func (c *call) verifyWithKernel() error {
	if c.Root.Mount() == 0 {
		return nil // it was missing, or the removal will say that this system cannot do it
	}
	request := c.unmountRequest()
	request.Mounter, request.Owner = nil, nil
	_, err := c.requireNone(request)
	return err
}

// guardAgain looks once more after the guards, which may have taken their time.
func (c *call) guardAgain() error {
	if len(c.guards) == 0 {
		return nil
	}
	return inTurn(c.guard, c.lookAgain, c.verify)
}

func (c *call) lookAgain() (err error) {
	c.tree, err = c.requireNone(c.unmountRequest())
	return err
}

var errStillMounted = fault.New(mount.ErrMountsRemain, "it is mounted, so nothing was deleted",
	"stop whatever mounts it, or check that the mounter unmounts in this namespace, and try again")

func (c *call) requireNone(request unmount.Request) (*mounttree.Tree, error) {
	tree, err := unmount.List(c.ctx, c.pool, request)
	if tree == nil {
		return nil, err
	}
	failures := verifyFailures()
	for i, n := range tree.Order {
		if (i == 0 || n.Path != tree.Order[i-1].Path) && !c.isLeftover(n.Mount) {
			failures.Add(n.Path, errStillMounted)
		}
	}
	return tree, cmp.Or(failures.Err(c.Root.Path), c.refuseObstacles(tree))
}

func verifyFailures() *fault.List {
	return &fault.List{Describe: func(path string, cause error) error { return newError("verify", path, cause) }}
}

// refuseObstacles names the mounts of a look that have to stay, and on which the
// removal would fail half way.
func (c *call) refuseObstacles(tree *mounttree.Tree) error {
	failures, named := verifyFailures(), map[string]bool{}
	for _, o := range tree.Obstacles {
		name := c.respell(o.Name)
		if named[name] || !c.removes(name) || c.liesInLeftover(name) {
			continue
		}
		named[name] = true
		failures.Add(name, c.explainObstacle(o))
	}
	return failures.Err(c.Root.Path)
}

// explainObstacle never advises unmounting it, which can take the host's own mounts along.
func (c *call) explainObstacle(o mounttree.Obstacle) error {
	hint := "pass Keep with this path to delete the rest"
	switch {
	case c.unmounting.LayersOnly && o.Name == o.Path:
		return errStillMounted
	case c.unmounting.LayersOnly:
		hint = ""
	case c.respell(o.Name) == c.Root.Path:
		hint = "pass KeepDir to delete the rest"
	}
	text := fmt.Sprintf("it is also the mount point of %q, which is hidden or is not this tree's, so nothing was deleted", o.Path)
	return fault.Wrap(fault.New(syscall.EBUSY, text, hint), mount.ErrMountsRemain, ErrMountBoundary)
}

// respectListed treats the mounts that a fake keeps as the walk would real ones.
func (c *call) respectListed() error {
	tree := c.tree
	for _, n := range tree.Staying() {
		if n.Path == tree.Root() {
			return describeRemoval(c.Root.Path, c.ErrMountedRoot())
		}
		c.Keep.Paths = append(c.Keep.Paths, c.respell(n.Path))
	}
	if base := tree.Base; base != nil && c.EmptyMountedRoot && mounttree.IsKernelInterface(base.FSType) {
		return describeRemoval(c.Root.Path, remove.ErrKernelInterface(base.FSType))
	}
	if base := tree.Base; base != nil && base.IsNetwork() && base.Path != "/" && !c.AllowNetwork && !c.Root.Missing {
		return describeRemoval(c.Root.Path, remove.ErrOnNetwork(base.FSType))
	}
	return nil
}
