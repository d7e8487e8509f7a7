package engine

import (
	"errors"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/remove"
)

// ErrHasData is the cause with which MountPointOnly refuses a regular file that is not empty.
var ErrHasData = remove.ErrHasData

// failures is the error of a step. A step covers all roots, so it can fail on many paths. The error
// of a step that is of any other type is about the call's arguments.
type failures struct{ fault.List }

func (f *failures) Error() string { return f.Unwrap().Error() }

func (f *failures) Unwrap() error {
	return f.Err("", func(_, _ string, cause error) error { return cause })
}

// add adds the failures of another step's error, which may be nil.
func (f *failures) add(err error) {
	if other := new(failures); errors.As(err, &other) {
		f.Merge(&other.List)
	} else {
		f.Check(fault.OpVerify, "", err)
	}
}

func (f *failures) orNil() error {
	if f.Len() == 0 {
		return nil
	}
	return f
}

// failure returns the error of a step in which op has failed on path, or nil if cause is nil.
func failure(op, path string, cause error) error {
	var failed failures
	failed.Check(op, path, cause)
	return failed.orNil()
}
