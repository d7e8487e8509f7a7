package cleanup

import (
	"context"
	"io/fs"
	"slices"
	"time"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/handoff"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/worker"
	"github.com/teardown/teardown/mount"
)

type config struct {
	remove.Request
	followRoot   bool
	hasMounter   bool
	keep         []string // as the caller gave them
	guards       []func(context.Context) error
	listeners    []func(Event)
	stallTimeout time.Duration

	unmountOptions []mount.Option
	reachOptions   []mount.Option // those of them that say whom to ask, and for how long
}

// newConfig applies the options, of which those named in refused are errors.
func newConfig(opts []Option, refused []string) (*config, error) {
	c := &config{stallTimeout: worker.DefaultLimit}
	for _, opt := range opts {
		if opt.apply == nil {
			return nil, fault.Invalid("an Option is the zero value")
		}
		if slices.Contains(refused, opt.name) {
			return nil, fault.Invalid("the option " + opt.name + " does not apply to this function")
		}
		if err := opt.apply(c); err != nil {
			return nil, err
		}
	}
	return c, nil
}

var ownOptionFor = map[string]string{handoff.KeepRoot: "EmptyMountedRoot", handoff.FollowRoot: "FollowRoot", handoff.Keep: "Keep"}

func (c *config) addUnmountOptions(opts []mount.Option) error {
	for _, opt := range opts {
		name, duration := handoff.ReadLabel(opt)
		if own, ok := ownOptionFor[name]; ok {
			return fault.New(fs.ErrInvalid, "mount."+name+" would apply to the unmount alone", "use cleanup."+own)
		}
		if name == handoff.StallTimeout && duration > 0 {
			c.stallTimeout = duration
		}
		c.hasMounter = c.hasMounter || name == handoff.WithMounter
		if name == handoff.StallTimeout || name == handoff.WithMounter {
			c.reachOptions = append(c.reachOptions, opt)
		}
	}
	c.unmountOptions = append(c.unmountOptions, opts...)
	return nil
}
