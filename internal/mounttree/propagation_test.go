package mounttree_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/teardown/teardown/internal/mounttree"
)

// These tests follow docs/propagation.md, with /kubelet as the root. Each layout that a rule accepts
// stands beside the nearest ones that it must not accept.

// A ruleCase is a mount table, and what a call should do with it.
type ruleCase struct {
	// table has a line for each mount other than "/", whose ID and peer group are 1, in the kernel's
	// order: "ID PARENT PATH FILESYSTEM DIRECTORY PEER-GROUP [MASTER]". Peer group 0 is private.
	table []string

	keepRoot, strict bool
	keep             string // the path of a mount that the caller keeps
	removes          bool   // the caller deletes the mount points afterwards
	mountPoint       string // the path given to RemoveMountPoint, which then is the root

	// want has a step for each mount, in order. A bare "umount" propagates to the mount's twins.
	want []string
}

func parseTable(t *testing.T, lines []string) *mounttree.Table {
	t.Helper()
	var mounts []mounttree.Mount
	var filesystems []string
	for _, line := range slices.Concat([]string{"1 0 / sda / 1"}, lines) {
		var m mounttree.Mount
		if _, err := fmt.Sscan(line+" 0", &m.ID, &m.ParentID, &m.Path, &m.FSType, &m.FSRoot, &m.PeerGroup, &m.Master); err != nil {
			t.Fatalf("%q: %v", line, err)
		}
		filesystems = append(filesystems, m.FSType)
		m.Minor = uint32(1 + slices.Index(filesystems, m.FSType))
		mounts = append(mounts, m)
	}
	return mounttree.NewTable(mounts)
}

func (c ruleCase) steps(t *testing.T) (steps []string) {
	t.Helper()
	root := &mounttree.Root{Path: "/kubelet", KeepRoot: c.keepRoot, Strict: c.strict}
	selection := mounttree.Selection{
		Roots:       []*mounttree.Root{root},
		Keep:        func(m mounttree.Mount) bool { return m.Path == c.keep },
		AllowedMode: plainly,
	}
	if c.mountPoint != "" {
		root.Path, selection.MountPointOnly = c.mountPoint, true
	}
	if c.removes || c.mountPoint != "" {
		selection.Removes = func(string) bool { return true }
	}
	tree := parseTable(t, c.table).Select(selection, nil)
	for _, n := range tree.UnmountOrder {
		switch outer, ok := n.RslaveTarget(mounttree.Mode{}); {
		case !ok && tree.DeferToRemoval(n):
			steps = append(steps, "rmdir "+n.Path)
		case !ok:
			steps = append(steps, "refuse "+n.Path)
		case outer != nil:
			steps = append(steps, "make-rslave "+outer.Path+", umount "+n.Path)
		default:
			steps = append(steps, "umount "+n.Path)
		}
	}
	for _, obstacle := range tree.Obstacles {
		steps = append(steps, "report "+obstacle.Path)
	}
	return steps
}

func checkRule(t *testing.T, cases map[string]ruleCase) {
	t.Helper()
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			if got := c.steps(t); !slices.Equal(got, c.want) {
				t.Errorf("got:\n%s\nwant:\n%s", strings.Join(got, "\n"), strings.Join(c.want, "\n"))
			}
		})
	}
}

// mount /dev/sdb /disk; mount --bind /disk/kubelet /kubelet
const (
	disk     = "2 1 /disk sdb / 2"
	diskBind = "3 1 /kubelet sdb /kubelet 2"
)

// mount /dev/sdb /data; mount --bind /data /kubelet/v
const (
	data     = "2 1 /data sdb / 2"
	dataBind = "3 1 /kubelet/v sdb / 2"
)

func TestTwinIsForeignUnlessARuleSaysOtherwise(t *testing.T) {
	const original, copied = "4 2 /data/m sdc / 3", "5 3 /kubelet/v/m sdc / 3"
	protected := []string{"make-rslave /kubelet/v, umount /kubelet/v/m", "umount /kubelet/v"}
	plain := []string{"umount /kubelet/v/m", "umount /kubelet/v"}
	checkRule(t, map[string]ruleCase{
		"under a peer":               {table: []string{data, original, dataBind, copied}, want: protected},
		"though it is the newer one": {table: []string{data, dataBind, copied, original}, want: protected},
		"under a slave":              {table: []string{"2 1 /data sdb / 0 2", original, dataBind, copied}, want: protected},
		"under a slave of a slave": {
			table: []string{"2 1 /data sdb / 0 9", "6 1 /between sdb / 9 2", original, dataBind, copied},
			want:  protected,
		},
		"a mount under the master is no twin": {table: []string{data, original, "3 1 /kubelet/v sdb / 9 2", copied}, want: plain},
		"a private bind has no twins":         {table: []string{data, original, "3 1 /kubelet/v sdb / 0", copied}, want: plain},
		"another directory is no twin":        {table: []string{data, "4 2 /data/n sdc / 3", dataBind, copied}, want: plain},
	})
}

func TestMountInsideTheRootByAnotherPathIsOurs(t *testing.T) {
	const privateBind, onOther = "2 1 /other sda /kubelet 0", "3 2 /other/v sdc / 0"
	checkRule(t, map[string]ruleCase{
		"the copy on a data disk": {
			table:    []string{disk, diskBind, "4 3 /kubelet/v sdc / 3", "5 2 /disk/kubelet/v sdc / 3"},
			keepRoot: true,
			want:     []string{"umount /kubelet/v"},
		},
		"even if it was made there": {
			table: []string{"2 1 /other sda /kubelet 1", "3 2 /other/v sdc / 3", "4 1 /kubelet/v sdc / 3"},
			want:  []string{"umount /kubelet/v"},
		},
		"and the mounts inside it": {
			table: []string{
				"2 1 /other sda /kubelet 1", "3 2 /other/v sdc / 3", "4 1 /kubelet/v sdc / 3",
				"5 3 /other/v/inner sdd / 4", "6 4 /kubelet/v/inner sdd / 4",
			},
			want: []string{"umount /kubelet/v/inner", "umount /kubelet/v"},
		},
		"whatever those show": {
			table: []string{
				"2 1 /other sda /kubelet 1", "3 2 /other/v sdc / 3", "4 1 /kubelet/v sdc / 3",
				"5 3 /other/v/inner sde / 5", "6 4 /kubelet/v/inner sdd / 4",
			},
			want: []string{"umount /kubelet/v/inner", "umount /kubelet/v"},
		},
		"directly if propagation misses it": {table: []string{privateBind, onOther}, want: []string{"umount /other/v"}},
		"a hidden one is reported":          {table: []string{privateBind, onOther, "4 2 /other sdd / 0"}, keepRoot: true, want: []string{"report /other/v"}},
		"a foreign one is reported": {
			table:    []string{disk, "4 2 /disk/kubelet/v sdc / 3", "3 1 /kubelet sdb /kubelet 0"},
			keepRoot: true,
			want:     []string{"report /disk/kubelet/v"},
		},
	})
}

// The first row of the rule.
func TestTwinNewerThanTheBindOnTheRootAndThanOurMountIsACopy(t *testing.T) {
	const ours, twin = "4 3 /kubelet/v sdc / 3", "5 2 /disk/kubelet/v sdc / 3"
	protected := []string{"make-rslave /kubelet, umount /kubelet/v", "umount /kubelet"}
	checkRule(t, map[string]ruleCase{
		"newer than both":           {table: []string{disk, diskBind, ours, twin}, want: []string{"umount /kubelet/v", "umount /kubelet"}},
		"older than both":           {table: []string{disk, twin, diskBind, ours}, want: protected},
		"older than the bind alone": {table: []string{disk, ours, twin, diskBind}, want: protected},
		// The host may have made it, or a container may have made ours.
		"older than our mount alone": {table: []string{disk, diskBind, twin, ours}, want: []string{"refuse /kubelet/v", "umount /kubelet"}},
		"of another filesystem":      {table: []string{disk, diskBind, ours, "5 2 /disk/kubelet/v sdd / 4"}, want: protected},
		"of another directory":       {table: []string{disk, diskBind, ours, "5 2 /disk/kubelet/v sdc /sub 3"}, want: protected},
		"the bind is a volume":       {table: []string{disk, diskBind, ours, twin}, mountPoint: "/kubelet", want: protected},
		"in a cloned namespace's order": {
			table: []string{"3 1 /kubelet sdb / 2", ours, disk, "5 2 /disk/v sdc / 3"},
			want:  protected,
		},
	})
}

// The second row.
func TestTwinInsideACopyIsACopyUnlessItIsOlder(t *testing.T) {
	const (
		outer, outerCopy = "4 3 /kubelet/v sdc / 3", "5 2 /disk/kubelet/v sdc / 3"
		ours, twin       = "6 4 /kubelet/v/inner sdd / 4", "7 5 /disk/kubelet/v/inner sdd / 4"
	)
	protected := []string{"make-rslave /kubelet/v, umount /kubelet/v/inner", "umount /kubelet/v", "umount /kubelet"}
	checkRule(t, map[string]ruleCase{
		"newer than our mount": {
			table: []string{disk, diskBind, outer, outerCopy, ours, twin},
			want:  []string{"umount /kubelet/v/inner", "umount /kubelet/v", "umount /kubelet"},
		},
		"older than our mount":       {table: []string{disk, diskBind, outer, outerCopy, twin, ours}, want: protected},
		"older than the copy itself": {table: []string{disk, diskBind, outer, ours, twin, outerCopy}, want: protected},
		"inside an original": {
			table: []string{disk, outerCopy, diskBind, outer, ours, twin},
			want:  []string{"make-rslave /kubelet/v, umount /kubelet/v/inner", "make-rslave /kubelet, umount /kubelet/v", "umount /kubelet"},
		},
	})
}

// The third row.
func TestTwinUnderneathAnOlderMountIsACopy(t *testing.T) {
	const ours, twin, onTwin = "4 3 /kubelet/v/m sdc / 3", "5 2 /data/m sdc / 3", "6 5 /data/m sdd / 4"
	protected := []string{"make-rslave /kubelet/v, umount /kubelet/v/m", "umount /kubelet/v"}
	checkRule(t, map[string]ruleCase{
		"underneath an older mount": {table: []string{data, onTwin, dataBind, ours, twin}, want: []string{"umount /kubelet/v/m", "umount /kubelet/v"}},
		"underneath a newer mount":  {table: []string{data, dataBind, ours, twin, onTwin}, want: protected},
		"older than our mount":      {table: []string{data, onTwin, dataBind, twin, ours}, want: protected},
	})
}

// The fourth row.
func TestNewerTwinOnTheSourceOfABindIsACopy(t *testing.T) {
	const ours, twin = "4 3 /kubelet/v sdc / 3", "5 2 /data sdc / 3"
	refused := []string{"refuse /kubelet/v", "umount /kubelet/v"}
	checkRule(t, map[string]ruleCase{
		"newer than our mount":          {table: []string{data, dataBind, ours, twin}, want: []string{"umount /kubelet/v", "umount /kubelet/v"}},
		"older than our mount":          {table: []string{data, dataBind, twin, ours}, want: refused},
		"in a cloned namespace's order": {table: []string{dataBind, ours, data, twin}, want: refused},
		"on a subdirectory's bind":      {table: []string{"2 1 /data sdb /sub 2", "3 1 /kubelet/v sdb /sub 2", ours, twin}, want: refused},
		"the caller can delete instead": {table: []string{data, dataBind, ours, twin}, removes: true, want: []string{"rmdir /kubelet/v", "umount /kubelet/v"}},
		"the stack is inside another mount": {
			table: []string{data, "6 1 /kubelet/a sdd / 4", "3 6 /kubelet/a/v sdb / 2", "4 3 /kubelet/a/v sdc / 3", twin},
			want:  []string{"make-rslave /kubelet/a, umount /kubelet/a/v", "umount /kubelet/a/v", "umount /kubelet/a"},
		},
	})
}

func TestStackedMountWithAForeignTwinIsDetachedByDeletingItsMountPoint(t *testing.T) {
	restaged := []string{data, dataBind, "4 2 /data sdc / 3", "5 3 /kubelet/v sdc / 3"}
	checkRule(t, map[string]ruleCase{
		"RemoveMountPoint":    {table: restaged, mountPoint: "/kubelet/v", want: []string{"rmdir /kubelet/v", "umount /kubelet/v"}},
		"Teardown":            {table: restaged, removes: true, want: []string{"rmdir /kubelet/v", "umount /kubelet/v"}},
		"UnmountTree refuses": {table: restaged, want: []string{"refuse /kubelet/v", "umount /kubelet/v"}},
		"published twice": {
			table: []string{data, dataBind, "4 2 /data sdb / 2", "5 3 /kubelet/v sdb / 2"},
			want:  []string{"umount /kubelet/v", "umount /kubelet/v"},
		},
	})
}

func TestKeptMountIsAlwaysForeign(t *testing.T) {
	// mount --bind /kubelet/dir /kubelet/other; mount /dev/sdc /kubelet/dir/m
	table := []string{
		"2 1 /kubelet sdb / 2", "3 2 /kubelet/other sdb /dir 2", "4 2 /kubelet/dir/m sdc / 3", "5 3 /kubelet/other/m sdc / 3",
	}
	checkRule(t, map[string]ruleCase{
		"kept": {table: table, keep: "/kubelet/other/m", want: []string{"make-rslave /kubelet, umount /kubelet/dir/m"}},
		"not kept": {
			table: table,
			want:  []string{"umount /kubelet/dir/m", "umount /kubelet/other/m", "umount /kubelet/other", "umount /kubelet"},
		},
		"a mount outside the root is never made a slave": {
			table: table, keep: "/kubelet/other/m", keepRoot: true,
			want: []string{"refuse /kubelet/dir/m", "report /kubelet/other/m"},
		},
	})
}

func TestTwinsThatTheTableMayNotShowAreProtected(t *testing.T) {
	const volume, inner = "3 1 /kubelet/v sdb / 2", "4 3 /kubelet/v/m sdc / 3"
	protected := []string{"make-rslave /kubelet/v, umount /kubelet/v/m", "umount /kubelet/v"}
	plain := []string{"umount /kubelet/v/m", "umount /kubelet/v"}
	checkRule(t, map[string]ruleCase{
		"no sign of a twin":                 {table: []string{volume, inner}, want: plain},
		"a bind whose source is not listed": {table: []string{"3 1 /kubelet/v sdb /sub 2", inner}, want: protected},
		"a bind whose source is listed":     {table: []string{data, "3 1 /kubelet/v sdb /sub 2", inner}, want: plain},
		"a kernel filesystem":               {table: []string{"3 1 /kubelet/v sysfs / 2", inner}, want: protected},
		"a filesystem with devpts in it":    {table: []string{volume, "4 3 /kubelet/v/m devpts / 3"}, want: protected},
		"a target of RemoveMountPoint":      {table: []string{volume, inner}, mountPoint: "/kubelet/v", want: protected},
		"StrictIsolation":                   {table: []string{volume, inner}, strict: true, want: protected},
	})
}
