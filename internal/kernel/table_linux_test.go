package kernel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/sys/unix"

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

func TestOddLinesAreParsed(t *testing.T) {
	long := strings.Repeat("x ", 40_000)
	escaped := strings.ReplaceAll(long, " ", `\040`)
	for name, c := range map[string]struct {
		line string
		want mounttree.Mount
	}{
		"escapes": {`36 25 8:1 /a\040b /c\012 rw shared:1 master:2 - ext4 /dev/x\134 rw`, mounttree.Mount{
			ID: 36, ParentID: 25, Major: 8, Minor: 1, FSRoot: "/a b", Path: "/c\n", PeerGroup: 1, Master: 2, FSType: "ext4", Source: `/dev/x\`,
		}},
		"no source":         {"1 0 0:0 / /- rw - tmpfs  rw,name=a - b", mounttree.Mount{ID: 1, FSRoot: "/", Path: "/-", FSType: "tmpfs"}},
		"a dash as source":  {"1 0 0:0 / / rw - tmpfs - rw", mounttree.Mount{ID: 1, FSRoot: "/", Path: "/", FSType: "tmpfs", Source: "-"}},
		"odd bytes":         {"1 0 0:0 /\xff /\r rw - afs a\\b\r rw\r", mounttree.Mount{ID: 1, FSRoot: "/\xff", Path: "/\r", FSType: "afs", Source: "a\\b\r"}},
		"an NFS bind":       {"1 0 0:0 / / rw - nfs [::1]:/a rw", mounttree.Mount{ID: 1, FSRoot: "/a", Path: "/", FSType: "nfs", Source: "[::1]:/a"}},
		"long options":      {"1 0 0:0 / / rw - cifs s " + long, mounttree.Mount{ID: 1, FSRoot: "/", Path: "/", FSType: "cifs", Source: "s"}},
		"a long plain path": {"1 0 0:0 / /" + strings.Repeat("x", 70_000) + " rw - t s rw", mounttree.Mount{ID: 1, FSRoot: "/", Path: "/" + strings.Repeat("x", 70_000), FSType: "t", Source: "s"}},
		"long names": {fmt.Sprintf("1 0 0:0 /r%s /p%[1]s rw - t%[1]s s%[1]s rw", escaped), mounttree.Mount{
			ID: 1, FSRoot: "/r" + long, Path: "/p" + long, FSType: "t" + long, Source: "s" + long,
		}},
	} {
		got, err := parser{}.parse(strings.NewReader(c.line + "\n" + c.line))
		if err != nil || !slices.Equal(got, []mounttree.Mount{c.want, c.want}) {
			t.Errorf("%s gave %.200v, %v", name, fmt.Sprint(got), err)
		}
	}
}

func TestOverlayOptionsAreKeptAsTheyAre(t *testing.T) {
	options := `rw,lowerdir=/a\040b\134:` + strings.Repeat("/layer:", 200_000) + "/last\r"
	p := parser{overlays: map[uint64]string{}}
	_, err := p.parse(strings.NewReader("1 0 0:1 / / rw - overlay overlay " + options + "\n2 1 0:2 / /a rw - cifs s rw,pass=x\n"))
	if err != nil || !maps.Equal(p.overlays, map[uint64]string{1: options}) {
		t.Errorf("got the options of %d mounts, %v", len(p.overlays), err)
	}
}

func TestParseErrorQuotesNothing(t *testing.T) {
	for _, line := range []string{"", "1 1 0:2 / / rw tmpfs hunter2 rw", "1 1 0:2 / - tmpfs hunter2 rw", "1 1 2 / / rw - tmpfs hunter2 rw", "1 1 0:2 / / rw - tmpfs"} {
		if _, err := (parser{}).parse(strings.NewReader(line + "\n")); err != errUnparsableLine {
			t.Errorf("%q gave %v", line, err)
		}
	}
}

func TestParseReadsNoFurtherThanNeeded(t *testing.T) {
	const lines = "1 0 0:1 / / rw - tmpfs s rw\n2 1 0:2 / /a rw - tmpfs s rw\n3 1 0:3 / /cut"
	failing := func() io.Reader { return io.MultiReader(strings.NewReader(lines), iotest.ErrReader(unix.EINVAL)) }
	if got, err := (parser{enough: func(soFar []mounttree.Mount) bool { return len(soFar) == 2 }}).parse(failing()); len(got) != 2 || err != nil {
		t.Errorf("an early stop gave %v, %v", got, err)
	}
	if _, err := (parser{}).parse(failing()); err != unix.EINVAL {
		t.Errorf("a failed read gave %v", err)
	}
}
