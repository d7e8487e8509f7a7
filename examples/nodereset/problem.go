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
}

// A refusal is a reason not to begin, or not to delete, which the operator can overrule.
type refusal string

func (r refusal) Error() string { return string(r) }

func refuse(path, text, hint string) error {
	return &mount.Error{Path: path, Err: refusal(text), Hint: hint}
}

func (r *report) fail(ctx context.Context, step string, err error) {
	switch failure := new(mount.Error); {
	case err == nil:
		return
	case ctx.Err() != nil:
		r.Result = remains
		r.Problems = append(r.Problems, interruption(ctx, step))
	case errors.As(err, new(refusal)), errors.As(err, &failure) && slices.ContainsFunc(failure.Holders, isMount):
		r.Result = refused
	case step == "plan" && errors.Is(err, fs.ErrInvalid):
		r.Result = misused
	default:
		r.Result = remains
	}
	r.blocked = errors.Is(err, mount.ErrInFlight)
	for _, each := range multierr.Errors(err) {
		if echo := ctx.Err() != nil && (errors.Is(each, ctx.Err()) || errors.Is(each, errDeclined)); !echo || errors.Is(each, mount.ErrInFlight) {
			r.Problems = append(r.Problems, describe(step, each))
		}
	}
}

// isMount reports whether a holder is a mount that is stored in what is to be deleted.
func isMount(h mount.Holder) bool { return h.How == mount.HowMount }

// isUnverified reports whether TeardownAll failed in neither of its halves.
func isUnverified(err error) bool {
	return err != nil && !slices.ContainsFunc(multierr.Errors(err), func(each error) bool {
		failure := new(mount.Error)
		return errors.As(each, &failure) && (failure.Op == mount.OpUnmount || failure.Op == mount.OpRemove)
	})
}

func interruption(ctx context.Context, step string) problem {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return problem{Step: step, Error: "timed out", Holders: []holder{}, Advice: "run again, with a longer --timeout"}
	}
	return problem{Step: step, Error: "interrupted", Holders: []holder{}, Advice: "run again to finish"}
}

func describe(step string, err error) problem {
	p := problem{Step: step, Error: printable(err.Error()), Holders: []holder{}, Advice: advise(step, err)}
	if failure := new(mount.Error); errors.As(err, &failure) {
		p.Path, p.Error = name(failure.Path), printable(failure.Err.Error())
		for _, h := range failure.Holders {
			p.Holders = append(p.Holders, holder(h))
		}
	}
	return p
}
