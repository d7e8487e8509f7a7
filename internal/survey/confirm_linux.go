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

// confirm returns the candidates whose entries exist and hold data that would be lost.
func (q *removalQuery) confirm(ctx context.Context, pool *worker.Pool, candidates []candidate) ([]Dependent, error) {
	candidates, err := q.searchForImages(candidates)
	if err != nil || len(candidates) == 0 {
		return nil, err
	}
	var dependents []Dependent
	first := q.Roots[0]
	work := worker.Work{Name: "confirm dependents of " + first.Path, ViaMountID: first.MountID}
	err = pool.RunExclusive(ctx, work, func(t *worker.Task) error {
		for _, c := range candidates {
			t.NoteProgress()
			counts, err := c.confirm()
			if err := cmp.Or(t.Ctx.Err(), err); err != nil {
				return err
			}
			if counts {
				dependents = append(dependents, c.Dependent)
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return dependents, nil
}

// searchForImages returns the given candidates, with each image that has no known path replaced by the
// entries that have one of its names.
func (q *removalQuery) searchForImages(given []candidate) (candidates []candidate, err error) {
	byName := map[string][]candidate{}
	for _, c := range given {
		if c.image == nil || c.image.names == nil {
			candidates = append(candidates, c)
			continue
		}
		for _, name := range c.image.names {
			byName[name] = append(byName[name], c)
		}
	}
	if len(byName) == 0 {
		return candidates, nil
	}
	err = q.Walk(func(entry string) {
		for _, c := range slices.Concat(byName[path.Base(entry)], byName["/"]) {
			c.Entry = entry
			c.IsHidden = false
			candidates = append(candidates, c)
		}
	})
	return candidates, err
}

// confirm reports whether the candidate counts, and corrects its Role. An entry that cannot be examined
// is assumed to exist, so that it stays protected.
func (c *candidate) confirm() (counts bool, err error) {
	if c.IsHidden {
		return true, nil
	}
	var st unix.Stat_t
	dir, name, err := sys.OpenPathParent(c.Entry)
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
	case c.image != nil:
		return c.image.mayHaveImage(&st), nil
	case c.Role == Source && st.Mode&unix.S_IFMT != unix.S_IFDIR:
		// A bind of one file keeps the file's data after the source is unlinked, and every container has
		// such binds, as on /etc/hosts. Only one of the caller's own can matter, if the caller keeps it.
		c.Role = SourceFile
		return c.IsOwn, nil
	}
	return true, nil
}
