//go:build !linux

package namespace

import (
	"context"
	"errors"
)

// Run returns errors.ErrUnsupported, because only Linux has mount namespaces.
func Run(context.Context, string, func()) error { return errors.ErrUnsupported }
