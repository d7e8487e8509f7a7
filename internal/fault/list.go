package fault

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"go.uber.org/multierr"
)

// Listed is how many failures are reported one by one.
const Listed = 100

var sentinels = []error{
	ErrMountsRemain, ErrPropagation, ErrInFlight, ErrMountBoundary, ErrNetworkFilesystem,
	ErrGuardRefused, context.Canceled, context.DeadlineExceeded,
}

// A List collects failures in bounded memory.
type List struct {
	// Describe makes the typed error for one failure.
	Describe func(path string, cause error) error

	listed   []*failure
	alike    map[likeness]*failure
	unlisted int
	kinds    map[error]bool
}

type failure struct {
	path  string
	cause error
	more  int // failures like it
}

type likeness struct{ place, text, hint string }

// AddAlike is Add for a cause that lies in one place and can fail many paths. It is
// reported once, with a count, for the path that sorts first.
func (l *List) AddAlike(place, path string, cause error) {
	key := likeness{place, cause.Error(), Hint(cause)}
	if first := l.alike[key]; first != nil {
		first.path, first.more = min(first.path, path), first.more+1
		return
	}
	if l.alike == nil {
		l.alike = map[likeness]*failure{}
	}
	if l.Add(path, cause); l.unlisted == 0 {
		l.alike[key] = l.listed[len(l.listed)-1]
	}
}

// Add records a failure.
func (l *List) Add(path string, cause error) {
	if len(l.listed) < Listed {
		l.listed = append(l.listed, &failure{path: path, cause: cause})
		return
	}
	if l.unlisted++; l.kinds == nil {
		l.kinds = map[error]bool{}
	}
	for _, sentinel := range sentinels {
		if errors.Is(cause, sentinel) {
			l.kinds[sentinel] = true
		}
	}
	if errno := syscall.Errno(0); errors.As(cause, &errno) {
		l.kinds[errno] = true
	}
}

// Err combines the failures. Those past the limit become one error about root.
func (l *List) Err(root string) (err error) {
	for _, f := range l.listed {
		cause := f.cause
		if f.more > 0 {
			cause = New(cause, fmt.Sprintf("%v (%d paths fail this way)", cause, f.more+1), Hint(cause))
		}
		err = multierr.Append(err, l.Describe(f.path, cause))
	}
	if l.unlisted == 0 {
		return err
	}
	var kinds error
	for kind := range l.kinds {
		kinds = errors.Join(kinds, kind)
	}
	rest := l.Describe(root, New(kinds, fmt.Sprintf("%d more failures are not listed", l.unlisted), ""))
	return multierr.Append(err, rest)
}
