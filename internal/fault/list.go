package fault

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"go.uber.org/multierr"
)

// MaxListed is how many failures are reported one by one.
const MaxListed = 100

var sentinels = []error{
	ErrMountsRemain, ErrPropagation, ErrInFlight, ErrMountBoundary, ErrNetworkFilesystem,
	ErrGuardRefused, context.Canceled, context.DeadlineExceeded,
}

// A List collects the failures of one call, in bounded memory.
type List struct {
	listed   []*failure
	byCause  map[likeness]*failure
	unlisted failure // stands for those past the limit, and matches their sentinels and errnos
}

type failure struct {
	likeness likeness
	path     string
	cause    error
	paths    int // how many fail this way
}

// Failures with the same likeness have one cause.
type likeness struct{ op, place, what string }

// Add records a failure, unless the very same one is recorded already.
func (l *List) Add(op, path string, cause error) {
	if key := (likeness{op, path, cause.Error()}); l.byCause[key] == nil {
		l.add(failure{key, path, cause, 1})
	}
}

// Check is Add for an error that may be nil, and reports whether it is.
func (l *List) Check(op, path string, err error) bool {
	if err != nil {
		l.Add(op, path, err)
	}
	return err == nil
}

// AddGrouped is Add for a cause that can fail many paths. Failures in one place that read the same
// but for numbers, such as a user's, are reported once, with a count, for the path that sorts first.
func (l *List) AddGrouped(op, place, path string, cause error) {
	words := strings.FieldsFunc(cause.Error()+Hint(cause), unicode.IsDigit)
	l.add(failure{likeness{op, place, strings.Join(words, "")}, path, cause, 1})
}

// Merge adds the failures of another list. One that this list has for the same path is not
// counted again: the removal of a root meets all that has failed in a root inside it.
func (l *List) Merge(other *List) {
	for _, f := range other.listed {
		if known := l.byCause[f.likeness]; known == nil || known.path != f.path {
			l.add(*f)
		}
	}
	if other.unlisted.paths > 0 {
		l.count(other.unlisted)
	}
}

func (l *List) add(f failure) {
	switch first := l.byCause[f.likeness]; {
	case first != nil:
		first.paths += f.paths
		if f.path < first.path {
			first.path, first.cause = f.path, f.cause
		}
	case len(l.listed) < MaxListed:
		if l.byCause == nil {
			l.byCause = map[likeness]*failure{}
		}
		l.listed = append(l.listed, &f)
		l.byCause[f.likeness] = &f
	default:
		l.count(f)
	}
}

func (l *List) count(f failure) {
	l.unlisted.likeness = f.likeness
	l.unlisted.paths += f.paths
	for _, kind := range append(slices.Clip(sentinels), Errno(f.cause)) {
		if errors.Is(f.cause, kind) && !errors.Is(l.unlisted.cause, kind) {
			l.unlisted.cause = errors.Join(l.unlisted.cause, kind)
		}
	}
}

// Len returns how many errors there are, counting those that are not listed.
func (l *List) Len() int { return len(l.listed) + l.unlisted.paths }

// Err combines the failures, each in the type that describe gives it. Those past the limit
// become one error about root.
func (l *List) Err(root string, describe func(op, path string, cause error) error) (err error) {
	for _, f := range l.listed {
		cause := f.cause
		if f.paths > 1 {
			cause = New(cause, fmt.Sprintf("%v (%d paths fail this way)", cause, f.paths), Hint(cause))
		}
		err = multierr.Append(err, describe(f.likeness.op, f.path, cause))
	}
	if rest := l.unlisted; rest.paths > 0 {
		cause := New(rest.cause, fmt.Sprintf("%d more failures are not listed", rest.paths), "")
		err = multierr.Append(err, describe(rest.likeness.op, root, cause))
	}
	return err
}
