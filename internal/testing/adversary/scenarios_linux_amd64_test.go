package adversary_test

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	mountutils "k8s.io/mount-utils"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/kubemount"
)

const (
	arena  = "/w" // a shared tmpfs, made anew for each interleaving
	parent = arena + "/p"
	root   = parent + "/r"
	disk   = arena + "/disk/r" // the root's other name, where it has one
	source = arena + "/source" // the host's, and bound into the root
	// vault is private, and holds what all volumes show. They are binds of one filesystem,
	// so that not even the device tells one from another.
	vault    = "/vault"
	keptData = "/kept" // the FSRoot of the volumes that mount.Keep spares
)

// A layout has a directory d in its root, unless the root is a lone mount point.
type layout struct {
	lines []string
	held  string   // a mount that is busy
	kept  []string // files in the root that are not to go
	stays []string // the root's entries that may be left
	share string   // a FUSE mount whose server has gone
	// volume is a directory that a running container has bound, and whose file "junk" is therefore foreign.
	volume string
}

var (
	files    = layout{lines: []string{"file " + root + "/junk", "file " + root + "/d/junk", "file " + root + "/d/e/junk", "link " + root + "/link " + vault}}
	bundle   = files.with("bind " + vault + "/a " + root + "/d/v")
	busy     = layout{lines: bundle.lines, held: root + "/d/v"}
	ownDisk  = layout{lines: []string{"bind " + disk + " " + root}}.with(files.lines...)
	coverDev = files.with(hostsDev+"/pts", "rbind "+source+" "+root+"/d/v", "private "+root+"/d/v/pts", "bind "+vault+"/b "+root+"/d/v/pts")
	subPath  = ownDisk.with("bind "+source+" "+root+"/d/v", hostsDev+"/late")
	volume   = layout{lines: []string{"bind " + source + " " + root, hostsDev + "/late"}}
	stack    = layout{lines: []string{"bind " + vault + "/a " + root, "private " + root, "bind " + vault + "/b " + root}}

	// The upper layer is the copy of a mount on the source, and goes only with its mount point.
	restaged    = layout{lines: []string{"bind " + source + " " + root, hostsDev}}
	restagedPod = files.with("bind "+source+" "+root+"/d/v", hostsDev)

	keptLayer = files.with("bind "+vault+keptData+" "+root+"/d/v", "private "+root+"/d/v", "bind "+vault+"/b "+root+"/d/v")
	keptPaths = layout{
		lines: slices.Concat(bundle.lines, []string{"file " + root + "/v3/precious", "file " + root + "/v4/precious", "link " + root + "/current v3"}),
		kept:  []string{root + "/v3/precious"}, stays: []string{"current", "v3", "v4"},
	}
	keptFiles = layout{lines: slices.DeleteFunc(slices.Clone(keptPaths.lines), func(line string) bool { return line[:4] == "bind" }), kept: keptPaths.kept, stays: keptPaths.stays}

	// A container has a volume in the root, or beside it.
	runningPod = layout{lines: bundle.lines, volume: root + "/d/e"}
	besideAPod = layout{lines: bundle.with("file " + parent + "/other/junk").lines, volume: parent + "/other"}

	deadShare = layout{lines: files.lines, share: root + "/d/v"}
)

const hostsDev = "bind " + vault + "/a " + source

func (l layout) with(lines ...string) layout {
	l.lines = slices.Concat(l.lines, lines)
	return l
}

// A scenario is one call on one layout.
type scenario struct {
	layout
	entry func(ctx context.Context, root string, opts ...cleanup.Option) error // nil for UnmountTree

	keepsRoot, keepsMounts, wrapped bool
	detach, force                   mount.When
	dropIn, ownMounter              bool // it is kubemount's, which takes no context
	unmountsNothing                 bool
	ignoresDependents               bool
	isRefused                       bool   // it must fail, with ErrMountBoundary
	firstTarget                     string // an entry of the root that is resolved before it
}

var scenarios = map[string]scenario{
	"UnmountTree of a bundle":               {layout: bundle},
	"UnmountTree of a bundle with Keep":     {layout: bundle, keepsMounts: true},
	"UnmountTree of a covered /dev":         {layout: coverDev},
	"UnmountTree through a wrapper":         {layout: bundle, wrapped: true, keepsMounts: true},
	"UnmountTree above a kept layer":        {layout: keptLayer, keepsMounts: true},
	"UnmountTree with Keep":                 {layout: coverDev, keepsMounts: true},
	"UnmountTree with Keep and Detach":      {layout: coverDev, keepsMounts: true, detach: mount.FromStart},
	"UnmountTree with KeepRoot":             {layout: subPath, keepsRoot: true},
	"Teardown of a bundle":                  {layout: bundle, entry: cleanup.Teardown},
	"Teardown of a bound root":              {layout: subPath, entry: cleanup.Teardown},
	"Teardown with Keep":                    {layout: keptPaths, entry: cleanup.Teardown},
	"Teardown with Detach":                  {layout: busy, entry: cleanup.Teardown, detach: mount.AsFallback},
	"Teardown with EmptyMountedRoot":        {layout: subPath, entry: cleanup.Teardown, keepsRoot: true},
	"TeardownAll of nested roots":           {layout: bundle, entry: tearDownNested, firstTarget: "d"},
	"SafeRemoveAll":                         {layout: files, entry: cleanup.SafeRemoveAll, unmountsNothing: true},
	"SafeRemoveAll with Keep":               {layout: keptFiles, entry: cleanup.SafeRemoveAll, unmountsNothing: true},
	"SafeRemoveAll with EmptyMountedRoot":   {layout: ownDisk, entry: cleanup.SafeRemoveAll, unmountsNothing: true, keepsRoot: true},
	"Teardown of a restaged pod":            {layout: restagedPod, entry: cleanup.Teardown},
	"RemoveMountPoint of a restaged target": {layout: restaged, entry: cleanup.RemoveMountPoint},
	"RemoveMountPoint of a stack":           {layout: stack, entry: cleanup.RemoveMountPoint},
	"RemoveMountPoint of a subPath":         {layout: volume, entry: cleanup.RemoveMountPoint},
	"RemoveMountPoint of a subPath, lazily": {layout: volume, entry: cleanup.RemoveMountPoint, detach: mount.FromStart},

	"Teardown, ignoring dependents":       {layout: bundle, entry: cleanup.Teardown, ignoresDependents: true},
	"Teardown beside a running container": {layout: besideAPod, entry: cleanup.Teardown},
	"Teardown of a running pod":           {layout: runningPod, entry: cleanup.Teardown, isRefused: true},

	"UnmountTree with Force and Keep": {layout: deadShare, force: mount.FromStart, keepsMounts: true},
	"Teardown with Force":             {layout: deadShare, entry: cleanup.Teardown, force: mount.FromStart},

	"kubemount on a stack":              {layout: stack, entry: dropIn(new(mountutils.Mounter)), dropIn: true},
	"kubemount on a restaged target":    {layout: restaged, entry: dropIn(new(mountutils.Mounter)), dropIn: true},
	"kubemount with a driver's mounter": {layout: stack, entry: dropIn(driversMounter{mountutils.NewFakeMounter(nil)}), dropIn: true, ownMounter: true},
}

func dropIn(m mountutils.Interface) func(context.Context, string, ...cleanup.Option) error {
	return func(_ context.Context, root string, _ ...cleanup.Option) error {
		return kubemount.CleanupMountPoint(root, m, false)
	}
}

// A driversMounter makes a plain umount2, as the umount program would.
type driversMounter struct{ mountutils.Interface }

func (driversMounter) Unmount(path string) error { return unix.Unmount(path, 0) }

func tearDownNested(ctx context.Context, root string, opts ...cleanup.Option) error {
	return cleanup.TeardownAll(ctx, []cleanup.Target{{Path: root + "/d"}, {Path: root}}, opts...)
}

func (s scenario) call(ctx context.Context, retry time.Duration) error {
	unmount := []mount.Option{mount.RetryBusy(retry), mount.Detach(s.detach), mount.Force(s.force)}
	if s.wrapped {
		unmount = append(unmount, mount.WithMounter(h.Wrapped{Mounter: mount.System()}))
	}
	if s.entry == nil {
		if s.keepsRoot {
			unmount = append(unmount, mount.KeepRoot())
		}
		if s.keepsMounts {
			unmount = append(unmount, mount.Keep(func(m mount.Mount) bool { return m.FSRoot == keptData }))
		}
		return mount.UnmountTree(ctx, root, unmount...)
	}
	var opts []cleanup.Option
	if !s.unmountsNothing {
		opts = append(opts, cleanup.WithUnmount(unmount...))
	}
	if s.keepsRoot {
		opts = append(opts, cleanup.EmptyMountedRoot())
	}
	if s.ignoresDependents {
		opts = append(opts, cleanup.IgnoreDependentMounts())
	}
	if len(s.kept) > 0 {
		opts = append(opts, cleanup.Keep(root+"/current"))
	}
	return s.entry(ctx, root, opts...)
}
