package kubemount

import (
	"regexp"
	"strings"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/mount"
)

// optionAdvice matches a clause of a hint that names a Go option or function, such as ", or pass
// Detach" in "stop what uses it, or pass Detach". It relies on hints having no other capitalized word
// after "pass", "use" or "do without".
var optionAdvice = regexp.MustCompile(`(^|; |, or )(pass|use|do without) [A-Z][a-z][^;]*`)

// withoutOptionAdvice removes the advice about options from the hints in err, in place, and returns
// err. Callers of the two cleanup functions cannot pass options. The rest of each hint is kept, because
// it is useful in a driver's log.
func withoutOptionAdvice(err error) error {
	for _, each := range multierr.Errors(err) {
		if failure, ok := each.(*mount.Error); ok { //nolint:errorlint // this library never wraps a *mount.Error
			failure.Hint = strings.TrimPrefix(optionAdvice.ReplaceAllString(failure.Hint, ""), "; ")
		}
	}
	return err
}
