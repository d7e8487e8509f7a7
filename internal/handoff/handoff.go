// Package handoff carries what packages cleanup and mount tell each other and
// nobody else needs, so that neither has to export it.
package handoff

import (
	"context"
	"time"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/rootpath"
)

// A Call goes with a call from cleanup into mount.
type Call struct {
	// Root is resolved already, and must not be resolved again.
	Root rootpath.Root
	// LayersOnly limits the tree to the mounts on the root itself, and those inside them.
	LayersOnly bool
	// Obstacles is set by mount to those of its last look.
	Obstacles []mounttree.Obstacle
	// Tree is set by mount to the last that a mounter other than the system's listed.
	Tree *mounttree.Tree
}

type callKey struct{}

// With attaches c to ctx.
func With(ctx context.Context, c *Call) context.Context { return context.WithValue(ctx, callKey{}, c) }

// Take returns the attached call, or nil, and a context without it.
func Take(ctx context.Context) (*Call, context.Context) {
	c, _ := ctx.Value(callKey{}).(*Call)
	if c == nil {
		return nil, ctx
	}
	return c, With(ctx, nil)
}

// The names of the mount options that cleanup treats specially.
const (
	KeepRoot     = "KeepRoot"
	FollowRoot   = "FollowRoot"
	Keep         = "Keep"
	WithMounter  = "WithMounter"
	StallTimeout = "StallTimeout"
)

// A Label is embedded in a mount.Option, and says which option that is.
type Label struct {
	name     string
	duration time.Duration
}

// NewLabel labels an option with its name and, if it takes one, its duration.
func NewLabel(name string, duration time.Duration) Label { return Label{name, duration} }

func (l Label) label() Label { return l }

// ReadLabel returns what an option was labelled with.
func ReadLabel(option interface{ label() Label }) (name string, duration time.Duration) {
	l := option.label()
	return l.name, l.duration
}
