package survey_test

import (
	"os"
	"path"
	"slices"
	"testing"

	"github.com/teardown/teardown/internal/survey"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/internal/worker"
)

func TestMain(m *testing.M) { h.Main(m) }

// fakeSys covers /sys with a disk sdb that has a partition with two volumes on it, a disk sdc that shares a
// btrfs with sdd, an unused disk sde, and loop devices without nodes.
func fakeSys(t *testing.T) {
	t.Helper()
	h.Build(t, "tmpfs /sys")
	write := func(name, text string) {
		h.Mkdir(t, path.Dir(name))
		h.Must(t, os.WriteFile(name, []byte(text+"\n"), 0o600))
	}
	for name, text := range map[string]string{
		"sdb/dev": "240:16", "sdb/size": "100", "sdb/sdb1/dev": "240:17",
		"sdb1/dev": "240:17", "sdb1/size": "90", "sdb1/holders/dm-1": "", "sdb1/holders/dm-0": "",
		"dm-0/dev": "241:0", "dm-0/size": "40", "dm-0/dm/name": "vg-a",
		"dm-1/dev": "241:1", "dm-1/size": "50",
		"sdc/dev": "240:32", "sdc/size": "200",
		"sde/dev": "240:64", "sde/size": "300",
	} {
		write("/sys/class/block/"+name, text)
	}
	write("/sys/fs/btrfs/uuid/devices/sdc", "")
	write("/sys/fs/btrfs/uuid/devices/sdd", "")
	for name, l := range map[string]struct{ number, file, size string }{
		"loop900": {"7:900", "/dev/loop901", "1"},
		"loop901": {"7:901", "/dev/mapper/vg-a", "1"},
		"loop902": {"7:902", "/dev/sdd", "1"},
		"loop903": {"7:903", "/bound/in/a/container", "90"},
		"loop904": {"7:904", "/bound/in/a/container", "7"},
	} {
		h.Mkdir(t, "/sys/block/"+name)
		write("/sys/class/block/"+name+"/dev", l.number)
		write("/sys/class/block/"+name+"/size", l.size)
		write("/sys/class/block/"+name+"/loop/backing_file", l.file)
	}
	h.Mkdir(t, "/sys/block/loop905") // not attached
}

func TestDevicesThatAreBuiltOnADiskAreFound(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		fakeSys(t)
		pool, err := worker.Open(worker.DefaultStallTimeout)
		h.Must(t, err)
		defer pool.Close()
		for disk, want := range map[string][]string{
			"sdb": {
				"loop device /dev/loop901", "loop device /dev/loop900", "loop device /dev/loop903",
				"stacked device /dev/mapper/vg-a", "stacked device /dev/dm-1",
			},
			"sdc":  {"loop device /dev/loop902"},
			"sde":  nil,
			"gone": nil,
		} {
			var got []string
			for _, holder := range survey.FindClaims(t.Context(), pool, disk).Holders {
				got = append(got, holder.How+" "+holder.Device)
			}
			hasLoop, err := survey.HasLoopOn(t.Context(), pool, disk)
			if !slices.Equal(got, want) || hasLoop != (want != nil) || err != nil {
				t.Errorf("%s has the holders %q, and HasLoopOn gives %v, %v", disk, got, hasLoop, err)
			}
		}
	})
}
