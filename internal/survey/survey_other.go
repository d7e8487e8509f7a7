//go:build !linux

package survey

import (
	"context"
	"errors"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// A survey needs the /proc and /sys of Linux. Elsewhere the library deletes and unmounts nothing real.

type memory struct{}

// ForRemoval finds nothing.
func ForRemoval(context.Context, *worker.Pool, Request) (*Report, error) { return new(Report), nil }

// InListing finds nothing.
func InListing(context.Context, *worker.Pool, Request) (*Report, error) { return new(Report), nil }

// FindHolders finds nothing.
func FindHolders(context.Context, *worker.Pool, []mounttree.Mount) map[uint64]Finding { return nil }

// FindUsers cannot look.
func FindUsers(context.Context, *worker.Pool, Scope) ([]Holder, []Doubt, error) {
	return nil, nil, errors.ErrUnsupported
}

// FindClaims finds nothing.
func FindClaims(context.Context, *worker.Pool, string) Finding { return Finding{} }

// MountsOfInit finds nothing.
func MountsOfInit(context.Context, *worker.Pool) ([]mounttree.Mount, error) { return nil, nil }

// HasLoopOn finds nothing.
func HasLoopOn(context.Context, *worker.Pool, string) (bool, error) { return false, nil }
