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
		"never, and it misses": {func(read int) bool { return read%2 == 0 }, 10, errTableKeepsChanging},
	} {
		reads := 0
		mounts, err := readUntilAgreed(func() ([]mounttree.Mount, bool, error) {
			reads++
			table := []mounttree.Mount{{ID: uint64(100 + reads), Path: "/other"}, volume}
			if c.skips(reads) {
				table = table[:1]
			}
			return table, true, nil
		}, map[string]bool{"/r": true})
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
	_ = worker.RunWithoutPool(ctx, worker.Work{Name: "read"}, func(task *worker.Task) error {
		cancel()
		_, err := Table(task, nil)
		read <- err
		return err
	})
	if err := <-read; !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestParseLine(t *testing.T) {
	for line, want := range map[string]mounttree.Mount{
		"36 25 8:1 /a\\040b /c\\012 rw shared:1 master:2 - ext4 /dev/x\\134 rw\n": {
			ID: 36, ParentID: 25, Major: 8, Minor: 1, FSRoot: "/a b", Path: "/c\n", PeerGroup: 1, Master: 2, FSType: "ext4", Source: `/dev/x\`,
		},
		"1 1 0:2 / /- rw - tmpfs  rw,name=a - b\n": {ID: 1, ParentID: 1, Minor: 2, FSRoot: "/", Path: "/-", FSType: "tmpfs"},
	} {
		if got, _, ok := parseLine(line); !ok || got != want {
			t.Errorf("%q gave %+v, %v", line, got, ok)
		}
	}
	for _, line := range []string{"\n", "1 1 0:2 / / rw tmpfs x rw", "1 1 0:2 / - tmpfs x rw", "1 x 0:2 / / rw - tmpfs x rw", "1 1 0:2 / / rw shared:x - tmpfs x rw"} {
		if got, _, ok := parseLine(line); ok {
			t.Errorf("%q gave %+v", line, got)
		}
	}
}
