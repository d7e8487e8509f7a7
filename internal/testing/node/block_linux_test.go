//go:build node

package node

import (
	"path/filepath"
	"strings"
	"testing"
)

const (
	rawDisk = "/dev/vdd"
	podUID  = "aaaaaaaa-0000-4000-8000-000000000007"
)

// withBlockVolumes runs a reset on a node that has raw block volumes. They need an API server,
// so this does what the kubelet would: it binds the device's node, and attaches a loop device to the bind.
func withBlockVolumes(dir string, reset func(*testing.T)) func(*testing.T) {
	return func(t *testing.T) {
		const lookalike = "/srv/var/lib/kubelet/plugins/kubernetes.io/csi/volumeDevices/image"
		write(t, lookalike, strings.Repeat("x", 4096))
		// One of the host's own is on the same disk, so only its path tells it from the kubelet's.
		others := strings.Fields(sh(t, "losetup --find --show "+rawDisk+"; losetup --find --show "+lookalike))
		const describe = "losetup --noheadings --raw --output NAME,BACK-FILE | sort; head -c 65536 " + rawDisk + " | cksum"
		before := sh(t, describe)

		for _, volume := range []string{"kubernetes.io/csi/volumeDevices/pv-1/dev", "kubernetes.io~local-volume/volumeDevices/pv-2"} {
			bind := filepath.Join(dir, "plugins", volume, podUID)
			write(t, bind, "")
			sh(t, "mount --bind "+rawDisk+" "+bind+"; losetup --find "+bind)
		}
		reset(t)

		if after := sh(t, describe); after != before {
			t.Errorf("the loop devices and the disk's checksum are\n%swant\n%s", after, before)
		}
		sh(t, "losetup --detach "+strings.Join(others, " "))
	}
}
