package cleanup

import (
	"context"
	"io/fs"
	"slices"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/remove"
	"github.com/teardown/teardown/internal/unmount"
	"github.com/teardown/teardown/mount"
)

type config struct {
	remove.Request
	followRoot    bool
	emptyIfPlaced bool
	keep          []string // as the caller gave them
	guards        []func(context.Context) error
	listeners     []func(Event)
	unmounting    unmount.Config
	unmountUse    unmount.Use // what an option for the unmount has to be good for
}

// newConfig applies lists of options, each on top of those before it.
func (e entryPoint) newConfig(layers ...[]Option) (*config, error) {
	c := &config{unmounting: unmount.NewConfig()}
	c.unmounting.LayersOnly = e.layersOnly
	if c.AfterUnmount = !e.neverUnmounts; e.neverUnmounts {
		c.unmountUse = unmount.ForAll
	}
	for _, opts := range layers {
		for _, opt := range opts {
			if opt.apply == nil {
				return nil, fault.Invalid("an Option is the zero value")
			}
			if slices.Contains(e.refused, opt.name) {
				return nil, fault.Invalid("the option " + opt.name + " does not apply to this function")
			}
			if err := opt.apply(c); err != nil {
				return nil, err
			}
		}
		c.unmounting.Override()
	}
	return c, nil
}

func (c *config) addUnmountOptions(opts []mount.Option) error {
	for _, opt := range opts {
		if err := c.unmounting.Apply(unmount.Option(opt), c.unmountUse); err != nil {
			return err
		}
	}
	switch {
	case c.unmounting.KeepRoot:
		return forBothHalves("KeepRoot", "EmptyMountedRoot")
	case c.unmounting.FollowRoot:
		return forBothHalves("FollowRoot", "FollowRoot")
	case len(c.unmounting.Keep) > 0:
		return forBothHalves("Keep", "Keep")
	}
	return nil
}

func forBothHalves(given, instead string) error {
	return fault.New(fs.ErrInvalid, "mount."+given+" would apply to the unmount alone", "use cleanup."+instead)
}

func (c *config) hasMounter() bool { return c.unmounting.Mounter != nil }
