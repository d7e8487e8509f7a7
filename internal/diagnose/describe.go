package diagnose

import (
	"cmp"
	"errors"
	"slices"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/survey"
)

// A Description has the same fields as mount.Error, which documents them, so that one type converts to
// the other. Holder is mount.Holder, which this package cannot import.
type Description[Holder ~survey.Holder] struct {
	Op, Path string
	Err      error
	Holders  []Holder
	Hint     string
	Remedies []string
	KeepPath string
}

// Describe returns a failure with the holders and the advice that its cause carries. fault.Wrap keeps the
// result from matching fs.ErrNotExist, which callers tend to treat as success.
func Describe[Holder ~survey.Holder](op, path string, cause error) *Description[Holder] {
	advice := fault.AdviceFor(cause)
	// Some causes are shared between calls, so the caller gets a copy of the remedies.
	d := &Description[Holder]{Op: op, Path: path, Err: fault.Wrap(cause), Hint: advice.Hint(), Remedies: slices.Clone(advice.Remedies)}
	if slices.Contains(d.Remedies, "Keep") {
		d.KeepPath = cmp.Or(advice.KeepPath, path)
	}
	var held heldBy
	errors.As(cause, &held)
	for _, h := range held {
		d.Holders = append(d.Holders, Holder(h))
	}
	return d
}
