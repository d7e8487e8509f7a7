package kubemount

import (
	"regexp"
	"strings"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/mount"
)

// optionAdvice is a clause of a hint that names a Go option or function, as in "stop what uses
// it, or pass Detach". Hints capitalise no other word after these verbs.
var optionAdvice = regexp.MustCompile(`(^|; |, or )(pass|use|do without) [A-Z][a-z][^;]*`)

// withoutOptionAdvice drops the advice that a caller of mount-utils' functions cannot follow,
// and keeps the rest for the driver's log.
func withoutOptionAdvice(err error) error {
	for _, each := range multierr.Errors(err) {
		if failure, ok := each.(*mount.Error); ok { //nolint:errorlint // the library's own are never wrapped
			failure.Hint = strings.TrimPrefix(optionAdvice.ReplaceAllString(failure.Hint, ""), "; ")
		}
	}
	return err
}
