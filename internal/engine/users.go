package engine

import (
	"context"
	"maps"
	"slices"

	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/survey"
	"github.com/teardown/teardown/internal/unmount"
)

// Users returns what uses the files and mounts that TearDown would take away. With an error there may be more.
func (r Request) Users(ctx context.Context, targets ...Target) (users []survey.Holder, err error) {
	err = (&call{Request: r}).run(ctx, targets, func(c *call) error {
		var failed failures
		scope := survey.Scope{IsKept: c.marks.InKept, Unmounts: func(path string) bool { return !c.keeps(path) }, Removes: c.removes}
		for _, job := range c.newJobs(&failed) {
			// Only a listing shows whether a custom mounter is a fake, whose users are not on this machine.
			if job.Mounter != nil && !job.ListTree() {
				return &failed
			} else if job.Mounter.Fake().Name != "" {
				users = append(users, usersOfFake(job)...)
				continue
			}
			for _, t := range job.Targets {
				scope.Roots = append(scope.Roots, mounttree.Root{Path: t.Root.Path, KeepRoot: t.Config.KeepRoot})
			}
		}
		held := &survey.Report{Entries: map[string]survey.Finding{}}
		failed.add(c.addEntriesOfFakes(held))
		for _, entry := range slices.Sorted(maps.Keys(held.Entries)) {
			if c.removes(entry) {
				users = append(users, usersAt(entry, held.Entries[entry])...)
			}
		}
		if len(scope.Roots) == 0 {
			return failed.orNil()
		}
		found, doubts, err := survey.FindUsers(c.ctx, c.pool, scope)
		users = append(users, found...)
		if err != nil {
			failed.Add(c.Op, c.errorPath, fault.Prefix("cannot tell what uses it", err))
		}
		for _, doubt := range doubts {
			failed.Add(c.Op, c.errorPath, diagnose.ExplainDoubt(doubt))
		}
		return failed.orNil()
	})
	return users, err
}

// usersOfFake returns the holders that a test has put on the mounts of a fake.
func usersOfFake(job *unmount.Job) (users []survey.Holder) {
	if find := job.Mounter.Fake().FindHolders; find != nil {
		for _, n := range job.Tree.UnmountOrder {
			users = append(users, usersAt(n.Path, find([]mounttree.Mount{n.Mount})[n.ID])...)
		}
	}
	return slices.Compact(users) // The layers of a stack have the same holders.
}

func usersAt(path string, found survey.Finding) []survey.Holder {
	for i := range found.Holders {
		found.Holders[i].Path = path
	}
	return found.Holders
}
