package mounttree_test

import (
	"slices"
	"testing"

	"github.com/teardown/teardown/internal/mounttree"
)

func TestFilterRelatedKeepsWhatBearsOnTheRootFromAfar(t *testing.T) {
	slash := mounttree.Mount{ID: 1, Path: "/", FSRoot: "/", Minor: 1}
	other := mounttree.Mount{ID: 2, ParentID: 1, Path: "/other", FSRoot: "/", Minor: 2}
	volume := mounttree.Mount{ID: 3, ParentID: 1, Path: "/r/v", FSRoot: "/a", Minor: 3}
	sibling := mounttree.Mount{ID: 4, ParentID: 1, Path: "/out", FSRoot: "/b", Minor: 3}
	share, slave := sibling, sibling
	share.FSType, slave.PeerGroup, slave.Master = "nfs", 8, 7
	for name, c := range map[string]struct{ table, want []mounttree.Mount }{
		"another directory of its filesystem": {[]mounttree.Mount{slash, other, volume, sibling}, []mounttree.Mount{slash, volume}},
		"one that force would fail":           {[]mounttree.Mount{slash, other, volume, share}, []mounttree.Mount{slash, volume, share}},
		"one that passes unmounts on":         {[]mounttree.Mount{slash, other, volume, slave}, []mounttree.Mount{slash, volume, slave}},
		"a chroot":                            {[]mounttree.Mount{other, volume}, []mounttree.Mount{other, volume}},
	} {
		if got := mounttree.FilterRelated(c.table, []*mounttree.Root{{Path: "/r"}}); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
