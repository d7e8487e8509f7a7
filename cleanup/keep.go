package cleanup

import (
	"fmt"
	"io/fs"
	"slices"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
)

// resolveKept keeps a path as it is spelled, and all that it leads through.
func (c *call) resolveKept() error {
	for _, given := range c.keep {
		paths, err := c.spellingsOf(given)
		if err != nil {
			return fault.New(err, fmt.Sprintf("the path to keep %q: %v", given, err), fault.Hint(err))
		}
		if len(paths) == 0 {
			return fault.New(fs.ErrInvalid, fmt.Sprintf("the path to keep %q is not below the root", given),
				"give its whole path, starting with the root's")
		}
		absolute, err := rootpath.Absolute(given)
		if err != nil {
			return err
		}
		c.keptRoute.Paths, c.kept = append(c.keptRoute.Paths, paths...), append(c.kept, absolute)
	}
	return c.traceKept()
}

// spellingsOf returns those names of a path that lie below the root.
func (c *call) spellingsOf(given string) ([]string, error) {
	if err := rootpath.Validate(given, rootpath.Rules{}); err != nil {
		return nil, err
	}
	kept, err := rootpath.Resolve(c.ctx, c.pool, given, rootpath.Rules{ReadOnly: true, LinkAlone: true, Faked: c.hasMounter()})
	return slices.DeleteFunc([]string{kept.Path, c.respell(kept.Spelled)}, func(path string) bool {
		return path == c.Root.Path || !mounttree.Within(path, c.Root.Path)
	}), err
}

func (c *call) traceKept() (err error) {
	if len(c.kept) > 0 {
		c.keptRoute, err = rootpath.Trace(c.ctx, c.pool, c.Root, c.kept, c.keptRoute)
	}
	// Of a spared root only the present counts: what was mounted on it was to go.
	if c.Keep = c.keptRoute; err == nil && len(c.spared) > 0 {
		c.Keep, err = rootpath.Trace(c.ctx, c.pool, c.Root, c.spared, c.keptRoute)
	}
	if err != nil {
		return fault.New(err, "following the paths to keep: "+err.Error(), fault.Hint(err))
	}
	return nil
}

// traceKeptAgain is for after the caller's code, or a long wait: a kept symlink may lead
// elsewhere by then. What it led to before stays too.
func (c *call) traceKeptAgain() error {
	if err := c.traceKept(); err != nil {
		return newError("verify", c.Root.Path, err)
	}
	return nil
}

// respell turns a path under the root as the caller spelled it into one under the real root.
func (c *call) respell(path string) string {
	if mounttree.Within(path, c.Root.Spelled) {
		return mounttree.Rebase(path, c.Root.Spelled, c.Root.Path)
	}
	return path
}

func (c *call) keepsMount(m mounttree.Mount) bool { return c.keeps(m.Path) }

// keeps reports whether path is kept, lies in something kept, or holds something kept.
func (c *call) keeps(path string) bool {
	path = c.respell(path)
	return slices.ContainsFunc(c.Keep.Paths, func(kept string) bool { return mounttree.Overlap(path, kept) })
}

// removes reports whether the entry at path is to go, with all that it holds.
func (c *call) removes(path string) bool {
	return !c.keeps(path) && (!c.KeepDir || c.respell(path) != c.Root.Path)
}
