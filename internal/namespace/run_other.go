//go:build !linux

// Package namespace runs a function in another mount namespace.
package namespace

import (
	"context"
	"errors"
)

// Run is not supported.
func Run(context.Context, string, func()) error { return errors.ErrUnsupported }
