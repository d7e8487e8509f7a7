package engine

import (
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/survey"
)

// addEntriesOfFakes adds to report the entries on which a fake mounter has another namespace's mount.
func (c *call) addEntriesOfFakes(report *survey.Report) error {
	for _, t := range c.targets {
		if ask := t.Config.Mounter.Fake().Survey; ask != nil {
			faked, err := ask(c.ctx, c.pool, survey.Request{Entries: true, Roots: []survey.Root{{Path: t.ListedPath}}})
			if err != nil {
				return failure(fault.OpVerify, c.errorPath, err)
			}
			for entry, found := range faked.Entries {
				report.Entries[c.underRealRoot(entry)] = found
			}
		}
	}
	return nil
}
