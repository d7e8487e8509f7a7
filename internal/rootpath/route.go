package rootpath

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// A Route is all that has to stay for some paths to lead to the same data afterwards:
// each symlink on the way, and where they end.
type Route struct {
	// Paths are those places that lie below the root, by the root's path. One that
	// ends in "/." is a directory that has to be there, but may be emptied.
	Paths []string
	// Entries knows them under the names that their directories list, by whichever
	// path those are seen.
	Entries map[Entry]Need
	// Ends knows the ends under any name: after a rename, or as the source of a bind.
	Ends map[sys.FileID]bool
	// Spelled is the path that was given to Follow, to compare with a Literal root.
	Spelled string
}

// An Entry is one name in one directory.
type Entry struct {
	Dir  sys.FileID
	Name string
}

// A Need says how much of an entry has to stay.
type Need int

// The zero Need is for an entry that may go.
const (
	Passage Need = iota + 1 // as much as is on the way
	Whole
)

func (r *Route) need(e Entry, need Need) { //nolint:unused // off Linux
	if need > r.Entries[e] {
		r.Entries[e] = need
	}
}

// Trace looks up absolute paths as they are now, and returns known with what they need added.
func Trace(ctx context.Context, pool *worker.Pool, root Root, paths []string, known Route) (Route, error) {
	route := Route{Paths: slices.Clone(known.Paths), Entries: map[Entry]Need{}, Ends: map[sys.FileID]bool{}}
	maps.Copy(route.Entries, known.Entries)
	maps.Copy(route.Ends, known.Ends)
	onDisk := func(t *worker.Task) error { return trace(t, root, paths, &route) }
	if root.Literal {
		route.Paths = append(route.Paths, root.below(paths)...)
	} else if err := lookUp(ctx, pool, fmt.Sprint("trace ", root.Path, paths), paths, onDisk); err != nil {
		return known, err
	}
	slices.Sort(route.Paths)
	route.Paths = slices.Compact(route.Paths)
	return route, nil
}

// Follow is Trace for one path, by no root's measure: Paths has each symlink on the way, and the end.
func Follow(ctx context.Context, pool *worker.Pool, absolute string) (Route, error) {
	route, err := Trace(ctx, pool, Root{Path: "/"}, []string{absolute}, Route{})
	route.Spelled = Spell(absolute)
	return route, err
}
