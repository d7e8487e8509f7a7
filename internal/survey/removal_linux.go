package survey

// This file has the steps of a survey before a deletion. rule_linux.go decides which mounts count.

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// A removalQuery is one call of ForRemoval or InListing.
type removalQuery struct {
	Request
	// These are the results. Each survey starts them afresh, since the one before may have failed.
	picks      map[string][]*pick // the mounts that deleting each entry would detach
	candidates []candidate
	memory     memory
}

// memory is what a Report holds for the next survey of the same call.
type memory struct {
	survey *removal
	// ownIsClear is set if no mount in the caller's table stored its data in the query's roots.
	ownIsClear bool
}

func (q *removalQuery) earlier() memory { return cmp.Or(q.Earlier, new(Report)).memory }

// A removal is a survey for the queries of ForRemoval.
type removal struct {
	*survey
	rootIndex
	queries []*removalQuery
	// isListingOnly is set by InListing.
	isListingOnly bool
	// testing lets one test of isEnough run at a time, since tables are read side by side.
	testing sync.Mutex

	onEntries map[*mounttree.Node][]onEntry
	// watched has the IDs of the roots' mounts on which the kernel would name an overlay's layer.
	watched map[uint64]bool
	// cleared has the overlays that have no layer in any root, whatever is unmounted.
	cleared map[overlayKey]bool
	// picked has the namespaceKey of each view that has a pick.
	picked map[string]bool
	unseen unseen
}

func newRemoval(t *worker.Task, queries ...*removalQuery) *removal {
	for _, q := range queries {
		q.picks, q.candidates = map[string][]*pick{}, nil
	}
	return &removal{
		survey:    newSurvey(t),
		queries:   queries,
		onEntries: map[*mounttree.Node][]onEntry{},
		watched:   map[uint64]bool{},
		cleared:   map[overlayKey]bool{},
		picked:    map[string]bool{},
	}
}

var removalQueries worker.Shared[*removalQuery]

// ForRemoval reports what would be lost if the request's roots were deleted. No timeout applies but
// ctx and the pool's stall timeout. If the survey cannot finish, ForRemoval returns an error.
func ForRemoval(ctx context.Context, pool *worker.Pool, request Request) (*Report, error) {
	q := &removalQuery{Request: request}
	return q.report(ctx, pool, func(t *worker.Task) error {
		answer := func(queries []*removalQuery) error { return newRemoval(t, queries...).answer() }
		err := removalQueries.Ask(t, q, answer)
		if err == nil && q.memory.survey.own.isOld && !q.memory.ownIsClear {
			// A dependent mount has turned up in the old table, but it may have been unmounted since.
			q.Earlier = nil
			err = removalQueries.Ask(t, q, answer)
		}
		return err
	})
}

// InListing is ForRemoval for the mounts in request.Listing alone, which came from a custom mounter.
// The roots' mount IDs must be those of that listing. Only Report.Dependents is filled in.
func InListing(ctx context.Context, pool *worker.Pool, request Request) (*Report, error) {
	q := &removalQuery{Request: request}
	return q.report(ctx, pool, func(t *worker.Task) error {
		r := newRemoval(t, q)
		r.isListingOnly = true
		return r.answer()
	})
}

// answer makes the survey.
func (r *removal) answer() error {
	if err := r.loadOwnTable(); err != nil {
		return err
	}
	r.rootIndex = newRootIndex(r.queries, r.own)
	if !r.isListingOnly {
		r.listThreads()
		r.readOtherTables(r.isEnough)
	}
	r.listMounts()
	r.pickMounts()
	// Look only at the processes of namespaces that have a picked mount. A large, healthy process can keep
	// its memory map locked for a while, so wait longer for each than a survey that only names holders.
	views := slices.DeleteFunc(slices.Clone(r.views), func(v *view) bool { return !r.picked[v.namespaceKey] })
	r.unseen = r.findUsers(views, time.Second)
	for _, q := range r.queries {
		hasOwn := slices.ContainsFunc(q.candidates, func(c candidate) bool { return c.IsOwn })
		q.memory = memory{r, q.Dependents && r.own.newestID != 0 && !hasOwn}
	}
	return r.err()
}

// loadOwnTable gives the survey the caller's table. A query that is alone may have brought one that will do.
func (r *removal) loadOwnTable() error {
	q := r.queries[0]
	switch earlier := q.earlier(); {
	case len(r.queries) > 1:
	case q.Listing.All != nil || r.isListingOnly:
		r.own.table = newTable(q.Listing)
		return nil
	case earlier.ownIsClear && r.task.Namespace.HasNoMountAfter(earlier.survey.own.newestID):
		// No mount has been added to a table that had no dependent mount, and unmounts cannot make one.
		r.own.table = earlier.survey.own.table
		r.own.isOld = true
		return nil
	}
	return r.readOwnTable()
}

// report runs the survey, and then confirms its findings on disk. That is left to each call, so that a
// root on a hung server holds up no other call.
func (q *removalQuery) report(ctx context.Context, pool *worker.Pool, survey func(*worker.Task) error) (*Report, error) {
	if err := pool.Run(ctx, survey); err != nil {
		return nil, err
	}
	r := q.memory.survey
	entries := map[string]Finding{}
	for entry, picks := range q.picks {
		entries[entry] = r.usersOf(picks...)
	}
	var counted []candidate
	for _, c := range q.candidates {
		if c.pick != nil {
			found := r.usersOf(c.pick)
			c.IsIdle = len(found.Holders) == 0
			c.Users.Add(found)
		}
		if c.countsIdle || !c.IsIdle {
			counted = append(counted, c)
		}
	}
	dependents, err := q.confirm(ctx, pool, counted)
	if err != nil {
		return nil, err
	}
	return &Report{Entries: entries, Dependents: dependents, memory: q.memory}, nil
}
