package main

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"syscall"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/cleanup"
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
}

func (r *report) fail(ctx context.Context, step string, err error) {
	switch {
	case err == nil:
		return
	case ctx.Err() != nil:
		r.Result = remains
		r.Problems = append(r.Problems, interruption(ctx, step))
	case errors.Is(err, errGuard), errors.Is(err, errInUse):
		r.Result = refused
	case step == "plan" && errors.Is(err, fs.ErrInvalid):
		r.Result = misused
	default:
		r.Result = remains
	}
	for _, each := range multierr.Errors(err) {
		if echo := ctx.Err() != nil && (errors.Is(each, ctx.Err()) || errors.Is(each, errDeclined)); !echo || errors.Is(each, mount.ErrInFlight) {
			r.Problems = append(r.Problems, describe(step, each))
		}
	}
}

// isUnverified reports whether TeardownAll failed in neither of its halves.
func isUnverified(err error) bool {
	return err != nil && !slices.ContainsFunc(multierr.Errors(err), func(each error) bool {
		failure := new(mount.Error)
		return errors.As(each, &failure) && (failure.Op == "unmount" || failure.Op == "remove")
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

// advise speaks of flags, where the library's hints speak of its options.
func advise(step string, err error) string {
	denied := errors.Is(err, syscall.EPERM) || errors.Is(err, syscall.EACCES)
	switch {
	case errors.Is(err, errGuard), errors.Is(err, errDeclined):
		return ""
	case errors.Is(err, errRedirected):
		return "run again, and read the new plan"
	case errors.Is(err, errInUse):
		return "end what the warnings name, as with --before-unmount"
	case step == "before-unmount" || step == "before-delete":
		return "mend the command, or pass it as --try-" + step
	case errors.Is(err, mount.ErrPropagation):
		return "run again under unshare --mount, which detaches it and spares its twin"
	case errors.Is(err, cleanup.ErrMountBoundary) && errors.Is(err, syscall.EBUSY):
		return "leave it out with --keep"
	case errors.Is(err, mount.ErrInFlight), errors.Is(err, syscall.ENOTCONN), errors.Is(err, syscall.ESTALE):
		return "bring its server back, or run again with --detach and --force"
	case errors.Is(err, cleanup.ErrNetworkFilesystem):
		return "shares are never emptied: unmount it, or leave it out with --keep"
	case errors.Is(err, mount.ErrMountsRemain) && errors.Is(err, syscall.EBUSY):
		return "stop what holds it and run again, or pass --detach"
	case denied && step == "delete":
		return "run as root, and pass --unlock if it is read-only or immutable"
	case denied:
		return "run as root"
	case errors.Is(err, mount.ErrMountsRemain):
		return "stop what mounts it, such as the kubelet, with --before-unmount"
	case errors.Is(err, cleanup.ErrMountBoundary):
		return "it is still a mount point: unmount it, or leave it out with --keep"
	case errors.Is(err, syscall.EBUSY):
		return "it has become a mount point by another path: run again (on RHEL 7, with --may-detach-mounts)"
	}
	return ""
}
