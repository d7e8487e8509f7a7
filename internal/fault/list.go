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

// These are the operations that internal packages name in a failure. Package mount exports them, with
// those that only the public packages name.
const (
	OpUnmount    = "unmount"
	OpListMounts = "list mounts"
	OpRemove     = "remove"
	OpVerify     = "verify"
	OpGuard      = "guard"
)

// MaxListed is the number of failures that a List reports individually. Further ones are only counted.
const MaxListed = 100

// sentinels are the errors that errors.Is must still find in a List's error when the failure that
// matched them was beyond MaxListed.
var sentinels = []error{
	ErrMountsRemain, ErrPropagation, ErrInFlight, ErrMountBoundary, ErrNetworkFilesystem,
	ErrGuardRefused, context.Canceled, context.DeadlineExceeded,
}

// A List collects the failures of one call. Its memory use is bounded, because it stores at most
// MaxListed failures and only counts the rest. The zero List is empty and ready to use.
type List struct {
	listed []*failure            // in the order in which they were added
	byKey  map[groupKey]*failure // the same failures as in listed
	// unlisted summarizes the failures beyond MaxListed. Its cause joins their sentinels and errnos.
	unlisted failure
}

// A failure is one reported error. It may stand for many paths that failed for the same reason.
type failure struct {
	key       groupKey
	path      string // of all the paths that failed for this reason, the one that sorts first
	cause     error  // the error for path
	pathCount int    // how many paths failed for this reason
}

// A groupKey decides which failures are reported as one: those with equal keys.
type groupKey struct {
	op    string // the operation that failed, such as "unmount"
	place string // the path that failed, or the place that was given to AddGrouped
	text  string // the error's message; from AddGrouped, the message and hint without digits
}

// Add records that op failed on path. It does nothing if a failure with the same op, path and message
// is listed already.
func (l *List) Add(op, path string, cause error) {
	key := groupKey{op: op, place: path, text: cause.Error()}
	if l.byKey[key] == nil {
		l.add(failure{key: key, path: path, cause: cause, pathCount: 1})
	}
}

// Check records err, as Add does, if err is not nil. It returns true if err is nil.
func (l *List) Check(op, path string, err error) bool {
	if err != nil {
		l.Add(op, path, err)
	}
	return err == nil
}

// AddGrouped records a failure whose cause may affect many paths, such as a read-only filesystem.
// place names what the paths have in common, such as that filesystem's mount point, and may be "".
//
// Failures are grouped if they have the same op and place, and their messages and hints differ only
// in digits, such as a user ID. A group is reported as one error, with the number of paths and the
// path that sorts first.
func (l *List) AddGrouped(op, place, path string, cause error) {
	withoutDigits := strings.Join(strings.FieldsFunc(cause.Error()+AdviceFor(cause).Hint(), unicode.IsDigit), "")
	key := groupKey{op: op, place: place, text: withoutDigits}
	l.add(failure{key: key, path: path, cause: cause, pathCount: 1})
}

// Merge adds the failures of other to l. It skips a failure that l already lists for the same path.
// Such duplicates arise with nested roots: removing /a fails again on every file that could not be
// removed from /a/b.
func (l *List) Merge(other *List) {
	for _, f := range other.listed {
		if known := l.byKey[f.key]; known == nil || known.path != f.path {
			l.add(*f)
		}
	}
	if other.unlisted.pathCount > 0 {
		l.addUnlisted(other.unlisted)
	}
}

// add merges f into the listed failure with the same key. If there is none, add lists f separately,
// or only counts f if the list is full.
func (l *List) add(f failure) {
	switch group := l.byKey[f.key]; {
	case group != nil:
		group.pathCount += f.pathCount
		if f.path < group.path {
			group.path = f.path
			group.cause = f.cause
		}
	case len(l.listed) < MaxListed:
		if l.byKey == nil {
			l.byKey = map[groupKey]*failure{}
		}
		l.listed = append(l.listed, &f)
		l.byKey[f.key] = &f
	default:
		l.addUnlisted(f)
	}
}

// addUnlisted counts f in the summary of the failures beyond MaxListed. It keeps the sentinels and
// the errno that f matches, so that errors.Is still finds them in the result of Err.
func (l *List) addUnlisted(f failure) {
	l.unlisted.key = f.key
	l.unlisted.pathCount += f.pathCount
	for _, kind := range append(slices.Clip(sentinels), Errno(f.cause)) {
		if errors.Is(f.cause, kind) && !errors.Is(l.unlisted.cause, kind) {
			l.unlisted.cause = errors.Join(l.unlisted.cause, kind)
		}
	}
}

// Len returns the number of listed failures, in which a group counts once, plus the number of paths
// that failed beyond MaxListed.
func (l *List) Len() int { return len(l.listed) + l.unlisted.pathCount }

// Err combines the failures into one error with multierr, and returns nil if there are none. It calls
// newError to convert each failure to the caller's error type. The failures beyond MaxListed become
// one final error, which gives their number and has root as its path.
func (l *List) Err(root string, newError func(op, path string, cause error) error) (err error) {
	for _, f := range l.listed {
		cause := f.cause
		if f.pathCount > 1 {
			cause = Reword(cause, fmt.Sprintf("%v (%d paths fail this way)", cause, f.pathCount))
		}
		err = multierr.Append(err, newError(f.key.op, f.path, cause))
	}
	if rest := l.unlisted; rest.pathCount > 0 {
		cause := New(rest.cause, fmt.Sprintf("%d more failures are not listed", rest.pathCount), "")
		err = multierr.Append(err, newError(rest.key.op, root, cause))
	}
	return err
}
