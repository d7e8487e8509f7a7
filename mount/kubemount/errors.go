package kubemount

import (
	"github.com/teardown/teardown/internal/diagnose"
	"github.com/teardown/teardown/mount"
)

// newError returns the *mount.Error for one failure. It names no option, because callers of the two
// cleanup functions cannot pass any. The rest of the hint is useful in a driver's log.
func newError(op, path string, cause error) error {
	failure := (*mount.Error)(diagnose.Describe[mount.Holder](op, path, cause))
	failure.Remedies, failure.KeepPath = nil, ""
	return mount.ForOperator(failure)
}
