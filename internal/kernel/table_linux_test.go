package kernel

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

func TestReadsMustAgreeAboutTheRootAlone(t *testing.T) {
	volume := mounttree.Mount{ID: 1, Path: "/r/v"}
	for name, c := range map[string]struct {
		skips     func(read int) bool
		wantReads int
		wantErr   error
	}{
		"churn elsewhere":      {func(int) bool { return false }, 2, nil},
		"a skipped line":       {func(read int) bool { return read == 1 }, 3, nil},
		"never, and it shows":  {func(read int) bool { return read%2 == 1 }, 10, nil},
		"never, and it misses": {func(read int) bool { return read%2 == 0 }, 10, errUnsettled},
	} {
		reads := 0
		mounts, err := readUntilAgreed(func() ([]mounttree.Mount, bool, error) {
			reads++
			table := []mounttree.Mount{{ID: uint64(100 + reads), Path: "/other"}, volume}
			if c.skips(reads) {
				table = table[:1]
			}
			return table, true, nil
		}, "/r")
		if reads != c.wantReads || !errors.Is(err, c.wantErr) || err == nil && !slices.Contains(mounts, volume) {
			t.Errorf("%s: %d reads gave %v, %v", name, reads, mounts, err)
		}
	}
}

func TestNewerMountKeepsAReusedID(t *testing.T) {
	got := dropReusedIDs([]mounttree.Mount{{ID: 1, Path: "/old"}, {ID: 2, Path: "/b"}, {ID: 1, Path: "/new"}})
	if !slices.Equal(got, []mounttree.Mount{{ID: 2, Path: "/b"}, {ID: 1, Path: "/new"}}) {
		t.Errorf("got %v", got)
	}
}

func TestTableReadStopsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	read := make(chan error, 1)
	_ = worker.DoAlone(ctx, worker.Work{Name: "read"}, func(task *worker.Task) error {
		cancel()
		_, err := Table(task, "/")
		read <- err
		return err
	})
	if err := <-read; !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}
