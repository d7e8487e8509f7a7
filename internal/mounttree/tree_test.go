package mounttree_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/teardown/teardown/internal/mounttree"
)

// link reads lines of "ID parent path [peer-group [device]]".
func link(lines ...string) *mounttree.Table {
	var mounts []mounttree.Mount
	for _, line := range lines {
		m := mounttree.Mount{FSRoot: "/"}
		_, _ = fmt.Sscan(line, &m.ID, &m.ParentID, &m.Path, &m.PeerGroup, &m.Minor)
		mounts = append(mounts, m)
	}
	return mounttree.NewTable(mounts)
}

// order gives the IDs to take, each followed by the mount to make a slave first, if any.
func order(tree *mounttree.Tree) string {
	var steps []string
	for _, n := range tree.UnmountOrder {
		switch target, ok := n.RslaveTarget(mounttree.Mode{}); {
		case !ok:
			steps = append(steps, fmt.Sprint(n.ID, ":refused"))
		case target != nil:
			steps = append(steps, fmt.Sprint(n.ID, ":slave", target.ID))
		default:
			steps = append(steps, fmt.Sprint(n.ID))
		}
	}
	return strings.Join(steps, " ")
}

func TestOrder(t *testing.T) {
	for name, c := range map[string]struct {
		table []string
		want  string
	}{
		"hiding mount first":           {[]string{"1 0 /", "2 1 /r/v/inner", "3 1 /r/v", "4 3 /r/v/top"}, "4 3 2"},
		"a dash sorts before a slash":  {[]string{"1 0 /", "2 1 /r/a/b", "3 1 /r/a-b", "4 1 /r/a"}, "4 3 2"},
		"shadows of old kernels":       {[]string{"1 0 /", "2 1 /r/v", "3 1 /r/v"}, "3 2"},
		"hidden from above":            {[]string{"1 0 /", "2 1 /r/x", "3 1 /r-backup", "4 1 /r/y/z"}, "2 4"},
		"mount over / is not entered":  {[]string{"1 0 /", "2 1 /", "3 2 /r/unseen", "4 1 /r/v"}, "4"},
		"chroot":                       {[]string{"5 9 /proc", "6 9 /r/v", "7 6 /r/v/n"}, "7 6"},
		"chroot with a mount over it":  {[]string{"5 9 /proc", "6 9 /r/v", "7 9 /"}, "6"},
		"root that is its own parent":  {[]string{"1 1 /", "2 1 /r/v"}, "2"},
		"parent lost in a torn read":   {[]string{"1 0 /", "3 2 /r/v/n"}, "3"},
		"parents in a loop":            {[]string{"1 0 /", "2 3 /r/v", "3 2 /r/v"}, "2 3"},
		"foreign twin":                 {[]string{"1 0 / 1 1", "2 1 /dev 2 2", "3 2 /dev/pts 3 3", "4 1 /r/dev 2 2", "5 4 /r/dev/pts 3 3"}, "5:slave4 4"},
		"foreign twin of an overmount": {[]string{"1 0 / 1 1", "2 1 /src 2 2", "3 1 /r/v 2 2", "4 2 /src 3 3", "5 3 /r/v 3 3"}, "5:refused 3"},
		"overmount copied back":        {[]string{"1 0 / 1 1", "2 1 /src 2 2", "3 1 /r/v 2 2", "5 3 /r/v 3 3", "4 2 /src 3 3"}, "5 3"},
		"the same in a clone's order":  {[]string{"1 0 / 1 1", "3 1 /r/v 2 2", "5 3 /r/v 3 3", "2 1 /src 2 2", "4 2 /src 3 3"}, "5:refused 3"},
		"twin of another filesystem":   {[]string{"1 0 / 1 1", "2 1 /src 2 2", "3 1 /r/v 2 2", "5 3 /r/v 3 3", "4 2 /src 4 4"}, "5:refused 3"},
		"twins once both overmounts drop": {[]string{
			"1 0 / 1 1", "2 1 /out 2 2", "9 8 /out/m 0 9", "3 1 /r/a 2 2", "4 1 /r/b 2 2", "5 3 /r/a/m 0 5", "6 4 /r/b/m 0 5", "8 2 /out/m 0 5", "7 6 /r/b/m 0 7",
		}, "5:slave3 3 7 6:slave4 4"},
	} {
		if got := order(link(c.table...).Select(mounttree.Selection{AllowedMode: plainly, Roots: []*mounttree.Root{{Path: "/r"}}}, nil)); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestAnyTableGivesAnOrderWithChildrenFirst(t *testing.T) {
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 0))
		var lines []string
		for id := range 8 {
			path := []string{"/", "/r", "/r/a", "/r/a/b", "/r/b", "/o"}[random.IntN(6)]
			lines = append(lines, fmt.Sprint(id+1, " ", random.IntN(9), " ", path, " ", random.IntN(3)))
		}
		tree := link(lines...).Select(mounttree.Selection{AllowedMode: plainly, Roots: []*mounttree.Root{{Path: "/r", Strict: seed%2 == 0}}}, nil)
		for i, n := range tree.UnmountOrder {
			if earlier := tree.UnmountOrder[:i]; !mounttree.Within(n.Path, "/r") || slices.Contains(earlier, n) || slices.Contains(earlier, n.Parent) {
				t.Fatalf("%q gives %s", lines, order(tree))
			}
		}
		if len(tree.UnmountOrder) > 0 && len(tree.Leaves()) == 0 {
			t.Fatalf("%q has nothing to begin with", lines)
		}
	}
}

func plainly(*mounttree.Node) mounttree.Mode { return mounttree.Mode{} }
