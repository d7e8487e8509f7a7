package cleanup

import (
	"cmp"
	"fmt"
	"slices"
	"syscall"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/mount"
)

// verify adds nothing to an unmount by the system's mounter, which has verified
// itself. After any other, the kernel and that mounter must both allow the removal.
func (c *call) verify() error {
	if c.mount.Tree == nil {
		return nil
	}
	return inTurn(c.respectListed, c.verifyWithKernel)
}

func (c *call) verifyWithKernel() error {
	if c.Root.Mount() == 0 {
		return nil // it was missing, or the removal will say that this system cannot do it
	}
	return c.requireNone(mount.StallTimeout(c.stallTimeout))
}

// guardAgain looks once more after the guards, which may have taken their time.
func (c *call) guardAgain() error {
	if len(c.guards) == 0 {
		return nil
	}
	return inTurn(c.guard, func() error { return c.requireNone(c.reachOptions...) }, c.verify)
}

var errStillMounted = fault.New(mount.ErrMountsRemain, "it is mounted, so nothing was deleted", "")

func (c *call) requireNone(opts ...mount.Option) error {
	mounts, err := mount.List(c.mountCtx(), c.given, c.scoped(opts...)...)
	if len(mounts) == 0 && err != nil {
		return err
	}
	failures := verifyFailures()
	for _, m := range slices.CompactFunc(mounts, func(a, b mount.Mount) bool { return a.Path == b.Path }) {
		failures.Add(m.Path, errStillMounted)
	}
	return cmp.Or(failures.Err(c.Root.Path), c.refuseObstacles())
}

func verifyFailures() *fault.List {
	return &fault.List{Describe: func(path string, cause error) error { return newError("verify", path, cause) }}
}

// refuseObstacles names the mounts of the last look that have to stay, and on which the
// removal would fail half way.
func (c *call) refuseObstacles() error {
	failures, named := verifyFailures(), map[string]bool{}
	for _, o := range c.mount.Obstacles {
		name := c.respell(o.Name)
		if named[name] || c.keeps(name) || c.KeepDir && name == c.Root.Path {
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
	case c.mount.LayersOnly && o.Name == o.Path:
		return errStillMounted
	case c.mount.LayersOnly:
		hint = ""
	case c.respell(o.Name) == c.Root.Path:
		hint = "pass KeepDir to delete the rest"
	}
	text := fmt.Sprintf("it is also the mount point of %q, which is hidden or is not this tree's, so nothing was deleted", o.Path)
	return fault.Wrap(fault.New(syscall.EBUSY, text, hint), mount.ErrMountsRemain, ErrMountBoundary)
}

// respectListed treats the mounts that a fake keeps as the walk would real ones.
func (c *call) respectListed() error {
	tree := c.mount.Tree
	for _, n := range tree.Staying() {
		if n.Path == tree.Root() {
			return describeRemoval(c.Root.Path, remove.ErrMountedRoot)
		}
		c.Keep.Paths = append(c.Keep.Paths, c.respell(n.Path))
	}
	if base := tree.Base; base != nil && base.IsNetwork() && base.Path != "/" && !c.AllowNetwork && !c.Root.Missing {
		return describeRemoval(c.Root.Path, remove.ErrOnNetwork(base.FSType))
	}
	return nil
}
