//go:build !linux

package host

import (
	"fmt"
	"runtime"
)

// Run fails: only Linux has mount namespaces.
func Run(Config, func() error) (int, error) {
	return 0, fmt.Errorf("%w: %s has no mount namespaces; use Linux", ErrUnavailable, runtime.GOOS)
}
