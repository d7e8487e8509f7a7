package kubemount

import (
	"regexp"
	"strings"

	"github.com/teardown/teardown/internal/engine"
	"github.com/teardown/teardown/mount"
)

// optionAdvice matches a clause of a hint that names a Go option or function, such as ", or pass
// Detach" in "stop what uses it, or pass Detach". It relies on hints having no other capitalized word
// after "pass", "use" or "do without".
var optionAdvice = regexp.MustCompile(`(^|; |, or )(pass|use|do without) [A-Z][a-z][^;]*`)

// newError returns the *mount.Error for one failure, without the advice about options in its hint. Callers
// of the two cleanup functions cannot pass options. The rest of the hint is useful in a driver's log.
func newError(op, path string, cause error) error {
	failure := (*mount.Error)(engine.Describe[mount.Holder](op, path, cause))
	failure.Hint = strings.TrimPrefix(optionAdvice.ReplaceAllString(failure.Hint, ""), "; ")
	return failure
}
