package survey

// This file checks on disk the entries that a survey has found by their paths.

import (
	"cmp"
	"context"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// confirm returns the query's candidates whose entries exist and hold data that would be lost.
func (q *removalQuery) confirm(ctx context.Context, pool *worker.Pool) ([]Dependent, error) {
	candidates, err := q.searchForImages()
	if err != nil || len(candidates) == 0 {
		return nil, err
	}
	var dependents []Dependent
	first := q.request.Roots[0]
	work := worker.Work{Name: "confirm dependents of " + first.Path, ViaMountID: first.MountID}
	err = pool.RunExclusive(ctx, work, func(t *worker.Task) error {
		for _, c := range candidates {
			t.NoteProgress()
			counts, err := c.confirm()
			if err := cmp.Or(t.Ctx.Err(), err); err != nil {
				return err
			}
			if counts {
				dependents = append(dependents, c.dependent)
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return dependents, nil
}

// searchForImages returns the query's candidates, with each image that has no known path replaced by the
// entries that have one of its names.
func (q *removalQuery) searchForImages() (candidates []candidate, err error) {
	byName := map[string][]candidate{}
	for _, c := range q.candidates {
		if im := c.backing.image; im != nil && im.names != nil {
			for _, name := range im.names {
				byName[name] = append(byName[name], c)
			}
		} else {
			candidates = append(candidates, c)
		}
	}
	if len(byName) == 0 {
		return candidates, nil
	}
	err = q.request.Walk(func(entry string) {
		for _, c := range slices.Concat(byName[path.Base(entry)], byName["/"]) {
			c.dependent.Entry = entry
			c.dependent.IsHidden = false
			candidates = append(candidates, c)
		}
	})
	return candidates, err
}

// confirm reports whether the candidate counts, and corrects its Role. An entry that cannot be examined
// is assumed to exist, so that it stays protected.
func (c *candidate) confirm() (counts bool, err error) {
	if c.dependent.IsHidden {
		return true, nil
	}
	var st unix.Stat_t
	dir, name, err := sys.OpenPathParent(c.dependent.Entry)
	if err == nil {
		st, err = sys.Lstat(dir, name)
		dir.Close()
	}
	switch {
	case err == unix.ENOENT, err == unix.ENOTDIR, err == unix.ELOOP:
		return false, nil
	case err == unix.EACCES:
		return true, nil
	case err != nil:
		return false, err
	case c.backing.image != nil:
		return c.backing.image.loop.mayHaveImage(&st), nil
	case c.dependent.Role == Source && st.Mode&unix.S_IFMT != unix.S_IFDIR:
		// A bind of one file keeps the file's data after the source is unlinked, and every container has
		// such binds, as on /etc/hosts. Only one of the caller's own can matter, if the caller keeps it.
		c.dependent.Role = SourceFile
		return c.dependent.IsOwn, nil
	}
	return true, nil
}
