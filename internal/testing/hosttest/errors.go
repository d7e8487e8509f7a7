package hosttest

import (
	"context"
	"errors"
	"io/fs"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/mount"
)

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// WantError checks that err matches every kind, and not fs.ErrNotExist.
func WantError(t testing.TB, err error, kinds ...error) {
	t.Helper()
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		t.Fatalf("got %v, want a failure that does not match fs.ErrNotExist", err)
	}
	for _, kind := range kinds {
		if !errors.Is(err, kind) {
			t.Errorf("got %q, want it to match %q", err, kind)
		}
	}
	wantOptionsOnlyAsRemedies(t, err)
}

var optionAdvice = regexp.MustCompile(`\b(pass|use|without) [A-Z][a-z]`)

// wantOptionsOnlyAsRemedies checks that a hint which names an option comes with Remedies, and that an
// operator is spared that part.
func wantOptionsOnlyAsRemedies(t testing.TB, err error) {
	t.Helper()
	for _, each := range multierr.Errors(err) {
		var failure, plain *mount.Error
		if !errors.As(each, &failure) || !errors.As(mount.ForOperator(failure), &plain) {
			continue
		}
		if optionAdvice.MatchString(plain.Hint) || optionAdvice.MatchString(failure.Hint) && len(failure.Remedies) == 0 {
			t.Errorf("%q has the remedies %q, and tells an operator %q", failure, failure.Remedies, plain.Hint)
		}
	}
}

// WantFailures checks that err holds one typed error for each path, and returns them.
func WantFailures(t testing.TB, err error, paths ...string) []*mount.Error {
	t.Helper()
	var failures []*mount.Error
	var got []string
	for _, each := range multierr.Errors(err) {
		var failure *mount.Error
		if !errors.As(each, &failure) {
			t.Fatalf("%q is a %T, want *mount.Error", each, each)
		}
		failures, got = append(failures, failure), append(got, failure.Path)
	}
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(paths))) {
		t.Fatalf("got failures at %q, want %q: %v", got, paths, err)
	}
	wantOptionsOnlyAsRemedies(t, err)
	return failures
}

// WantText checks that err's message has each phrase, and none of those that start with "!".
func WantText(t testing.TB, err error, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		text, unwanted := strings.CutPrefix(phrase, "!")
		if err == nil || strings.Contains(err.Error(), text) == unwanted {
			t.Errorf("got %v, want %q", err, phrase)
		}
	}
}

// Printed returns the output of a program that prints an error, as an error.
func Printed(t testing.TB, cmd *exec.Cmd) error {
	t.Helper()
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return errors.New(string(output))
}

// Deadline returns a context that ends after d.
func Deadline(t testing.TB, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	t.Cleanup(cancel)
	return ctx
}

// Events records the events of one call.
type Events []mount.Event

// Option makes a call record its events in e.
func (e *Events) Option() mount.Option {
	return mount.OnEvent(func(event mount.Event) { *e = append(*e, event) })
}

// Paths returns the paths of the events of one kind, sorted.
func (e *Events) Paths(kind mount.EventKind) []string {
	var paths []string
	for _, event := range *e {
		if event.Kind == kind {
			paths = append(paths, event.Mount.Path)
		}
	}
	slices.Sort(paths)
	return paths
}

// Want checks the paths of the events of one kind.
func (e *Events) Want(t testing.TB, kind mount.EventKind, paths ...string) {
	t.Helper()
	if got := e.Paths(kind); !slices.Equal(got, slices.Sorted(slices.Values(paths))) {
		t.Errorf("%s events: got %q, want %q; all: %v", kind, got, paths, *e)
	}
}

// Wrapped is a mounter that is not the system's own, and so gets no shortcuts.
type Wrapped struct{ mount.Mounter }
