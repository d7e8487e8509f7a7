package main

import (
	"context"
	"errors"
	"io/fs"
	"slices"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/mount"
)

// A problem is one reason why the node is not clean.
type problem struct {
	Step    string   `json:"step"`
	Path    name     `json:"path"`
	Error   string   `json:"error"`
	Holders []holder `json:"holders"`
	Advice  string   `json:"advice"`
}

type holder struct {
	How       string `json:"how"`
	PID       int    `json:"pid"`
	Command   string `json:"command"`
	Namespace string `json:"namespace"`
	Device    string `json:"device"`
	Pod       string `json:"pod"`
	Container string `json:"container"`
	Service   string `json:"service"`
	Path      string `json:"-"` // the problem has it
}

// A refusal is a reason not to begin, or not to delete, which the operator can overrule.
type refusal string

func (r refusal) Error() string { return string(r) }

func refuse(path, text, hint string) error {
	return &mount.Error{Path: path, Err: refusal(text), Hint: hint}
}

func (r *report) fail(ctx context.Context, step string, err error) {
	switch {
	case err == nil:
		return
	case ctx.Err() != nil:
		r.Result = remains
		r.Problems = append(r.Problems, interruption(ctx, step))
	case errors.As(err, new(refusal)), slices.ContainsFunc(multierr.Errors(err), holdsAMount):
		r.Result = refused
	case step == "plan" && errors.Is(err, fs.ErrInvalid):
		r.Result = misused
	default:
		r.Result = remains
	}
	if errors.Is(err, mount.ErrInFlight) {
		r.notes = append(r.notes, "nodereset does no more, but the kernel may keep its process until the blocked call returns")
	}
	for _, each := range multierr.Errors(err) {
		if echo := ctx.Err() != nil && (errors.Is(each, ctx.Err()) || errors.Is(each, errDeclined)); !echo || errors.Is(each, mount.ErrInFlight) {
			r.Problems = append(r.Problems, describe(step, each))
		}
	}
}

// failure returns the fields of one error.
func failure(err error) *mount.Error {
	fields := &mount.Error{Err: err}
	errors.As(err, &fields)
	return fields
}

// holdsAMount reports whether the error is that a mount is stored in what is to be deleted.
func holdsAMount(err error) bool {
	return slices.ContainsFunc(failure(err).Holders, func(h mount.Holder) bool { return h.How == mount.HowMount })
}

// isUnverified reports whether TeardownAll failed in neither of its halves.
func isUnverified(err error) bool {
	return err != nil && !slices.ContainsFunc(multierr.Errors(err), func(each error) bool {
		return failure(each).Op == mount.OpUnmount || failure(each).Op == mount.OpRemove
	})
}

func interruption(ctx context.Context, step string) problem {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return problem{Step: step, Error: "timed out", Holders: []holder{}, Advice: "run again, with a longer --timeout"}
	}
	return problem{Step: step, Error: "interrupted", Holders: []holder{}, Advice: "run again to finish"}
}

func describe(step string, err error) problem {
	p := problem{Step: step, Path: name(failure(err).Path), Error: printable(failure(err).Err.Error()), Holders: []holder{}, Advice: advise(step, err)}
	for _, h := range failure(err).Holders {
		p.Holders = append(p.Holders, holder(h))
	}
	return p
}
