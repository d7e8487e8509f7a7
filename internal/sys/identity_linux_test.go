package sys

import (
	"slices"
	"testing"

	"github.com/moby/sys/mountinfo"
)

// This only reads, so it needs no throwaway host.
func TestEachSourceOfAMountIDAgreesWithTheTable(t *testing.T) {
	ns, err := CurrentNamespace()
	if err != nil {
		t.Fatal(err)
	}
	defer ns.Close()
	fd, err := OpenPath(Cwd, "/dev/null")
	if err != nil {
		t.Fatal(err)
	}
	defer fd.Close()
	around, err := mountinfo.GetMounts(mountinfo.ParentsFilter("/dev/null"))
	if err != nil {
		t.Fatal(err)
	}
	slices.Reverse(around) // so that the top of a stack wins
	want := slices.MaxFunc(around, func(a, b *mountinfo.Info) int { return len(a.Mountpoint) - len(b.Mountpoint) })
	for name, method := range map[string]func(FD) (uint64, error){"fdinfo": ns.mountIDByFdinfo, "handle": mountIDByHandle, "statx": mountIDByStatx} {
		if id, err := method(fd); id != uint64(want.ID) && (id != 0 || name == "fdinfo") {
			t.Errorf("%s: got %d, %v, want %d", name, id, err, want.ID)
		}
		if _, err := method(FD{}); err == nil {
			t.Errorf("%s has an answer for a bad descriptor", name)
		}
	}
}
