package main

import (
	"regexp"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
)

const (
	k3s         = "/var/lib/rancher/k3s"
	claimName   = "pvc-0123abcd-0000-4000-8000-000000000001_default_db"
	localVolume = kubelet + "/pods/p/volumes/kubernetes.io~local-volume/pv"
)

func TestPersistentVolumeInAPathToDeleteIsARefusal(t *testing.T) {
	for name, c := range map[string]struct {
		dir   string
		mount func(t *testing.T, dir string)
	}{
		"local": {k3s + "/disks/db", func(t *testing.T, dir string) { h.Build(t, "bind "+dir+" "+localVolume) }},
		"CSI": {kubelet + "/plugins/driver/data/1", func(t *testing.T, dir string) {
			h.Build(t, "bind "+dir+" "+kubelet+"/pods/p/volumes/kubernetes.io~csi/pv/mount")
		}},
		"drained": {k3s + "/storage/" + claimName, func(*testing.T, string) {}},
		"hostPath": {k3s + "/other/" + claimName, func(t *testing.T, dir string) {
			h.Build(t, "file "+kubelet+"/pods/p/etc-hosts")
			startProcess(t, true, slave+"mount --bind "+dir+" /mnt; mount --bind "+kubelet+"/pods/p/etc-hosts /etc/hosts")
		}},
	} {
		for _, flag := range []string{"--keep", "--remove"} {
			t.Run(name+flag, func(t *testing.T) {
				onHost(t, func(t *testing.T) {
					h.Build(t, "file "+c.dir+"/rows", "file "+k3s+"/junk", "dir /mnt")
					c.mount(t, c.dir)
					args := []string{"--remove", k3s, "--empty", kubelet, "--before-unmount", "true"}
					wantRefusal(t, args, c.dir+": it holds a pod's persistent volume", "--keep", "--remove")
					h.WantFiles(t, c.dir+"/rows", k3s+"/junk")

					runJSON(t, 0, append(args[:4:4], flag, c.dir, anyway)...)
					if h.WantGone(t, k3s+"/junk"); flag == "--keep" {
						h.WantFiles(t, c.dir+"/rows")
					} else {
						h.WantGone(t, c.dir)
					}
				})
			})
		}
	}
}

func TestOrdinaryVolumesAreNoRefusal(t *testing.T) {
	onHost(t, func(t *testing.T) {
		const scratch = kubelet + "/pods/p/volumes/kubernetes.io~empty-dir/tmp"
		h.Build(t, "file /data/rows", "bind /data "+localVolume, "bind "+scratch+"/sub "+kubelet+"/pods/p/volume-subpaths/tmp/c/0",
			"tmpfs "+kubelet+"/plugins/kubernetes.io/csi/d/1/globalmount", "bind "+kubelet+"/plugins/kubernetes.io/csi/d/1/globalmount "+kubelet+"/pods/p/volumes/kubernetes.io~csi/pv/mount",
			"bind /big "+k3s+"/storage", "file /big/"+claimName+"/rows")
		wantNoUser(t, runJSON(t, 0, "--remove", k3s, "--empty", kubelet))
		h.WantFiles(t, "/data/rows", "/big/"+claimName+"/rows")

		h.Build(t, "file "+k3s+"/storage/"+claimName+"/rows")
		runJSON(t, 0, "--remove", k3s, "--remove", k3s+"/storage")
		h.WantGone(t, k3s)
	})
}

// advisedFlags finds each flag in a piece of advice, with its path or value if it has one.
var advisedFlags = regexp.MustCompile(`(--[a-z-]+(?:=false)?)(?: with (this path|"[^"]*")| (/\S*[^\s,]))?`)

// waysToFollow returns the arguments for each way on that the report advises.
func waysToFollow(t *testing.T, r report) (ways [][]string) {
	t.Helper()
	for _, p := range r.Problems {
		for _, match := range advisedFlags.FindAllStringSubmatch(p.Advice, -1) {
			switch flag, quoted, plain := match[1], match[2], match[3]; {
			case flag == "--before-unmount": // The command is the operator's own.
			case plain != "":
				ways = append(ways, []string{flag, plain})
			case strings.HasPrefix(quoted, `"`):
				given, err := strconv.Unquote(quoted)
				h.Must(t, err)
				ways = append(ways, []string{flag, given})
			case flag == "--keep" || flag == "--empty" || flag == "--remove":
				ways = append(ways, []string{flag, string(p.Path)})
			default:
				ways = append(ways, []string{flag})
			}
		}
	}
	return ways
}

// Each piece of advice has to lead on, and to cost no data but what its problem names.
func TestEveryAdviceIsSafeToFollow(t *testing.T) {
	const token = "/1/volumes/kubernetes.io~projected/token"
	for name, c := range map[string]struct {
		ways   int
		layout []string
	}{
		"pods linked to a disk":    {2, []string{"link " + kubelet + "/pods /mnt/disk/pods", "tmpfs /mnt/disk/pods" + token}},
		"pods under another name":  {2, []string{"link " + kubelet + "/pods /mnt/disk/p", "tmpfs /mnt/disk/p" + token}},
		"pods beside other data":   {2, []string{"link " + kubelet + "/pods /mnt/disk", "tmpfs /mnt/disk" + token}},
		"a disk as the root":       {4, []string{"tmpfs /mnt/disk/pods" + token, "tmpfs /mnt/disk/plugins/kubernetes.io/csi/d/1/globalmount"}},
		"a database of the host's": {2, []string{"file " + hostsDatabase}},
		"a damaged manifest":       {2, []string{"file " + etcdManifest}},
		"a stored volume":          {2, []string{"bind " + kubelet + "/storage/1 " + localVolume}},
		"a mount that stays":       {2, []string{"bind " + kubelet + "/storage /mnt/longhorn"}},
		"a hidden copy":            {1, []string{"bind " + kubelet + " " + kubelet, "rbind /dev " + kubelet + "/dev"}},
	} {
		for way := range c.ways {
			t.Run(name+" "+strconv.Itoa(way), func(t *testing.T) {
				onHost(t, func(t *testing.T) {
					h.Build(t, append([]string{"tmpfs /mnt/disk", "file /mnt/disk/precious/rows", "file /mnt/disk/plugins/precious"}, c.layout...)...)
					args := kubeadm
					status, r := tryJSON(t, args...)
					ways := waysToFollow(t, r)
					if status == 0 || len(ways) != c.ways {
						t.Fatalf("want %d ways on:\n%s", c.ways, r.Summary)
					}
					for range 2 { // one for each problem
						if args = append(ways[min(way, len(ways)-1)], args...); status != 0 {
							status, r = tryJSON(t, args...)
						}
						if status != 0 {
							ways = waysToFollow(t, r)
						}
					}
					if status != 0 {
						t.Errorf("%q does not get through:\n%s", args, r.Summary)
					}
					h.WantFiles(t, "/mnt/disk/precious/rows", "/mnt/disk/plugins/precious")
				})
			})
		}
	}
}

func TestPersistentVolumeIsFoundUnderAnyPath(t *testing.T) {
	for name, c := range map[string]struct{ layout, args []string }{
		"in an emptied path":   {[]string{"dir /data", "link /data/k3s " + k3s, "dir " + k3s}, []string{"--remove", "/var/lib/rancher", "--empty", k3s}},
		"in a bind's source":   {[]string{"bind /data/k3s " + k3s}, []string{"--remove", k3s, "--remove", "/data/k3s"}},
		"in another directory": {nil, []string{"--remove", "/data/k3s", anyway}},
	} {
		t.Run(name, func(t *testing.T) {
			onHost(t, func(t *testing.T) {
				const rows = "/data/k3s/storage/" + claimName + "/rows"
				h.Build(t, append(c.layout, "file "+rows)...)
				wantRefusal(t, c.args, claimName+": it holds a pod's persistent volume")
				h.WantFiles(t, rows)
			})
		})
	}
}

func TestSearchForVolumesEntersNoHungMountAsRoot(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		fusetest.Mount(t, "/data", "/opt/local-path-provisioner").Stall()
		fusetest.Mount(t, "/data", kubelet+"/hung").Stall()
		runJSON(t, 0, "--profile", "kubeadm", "--dry-run", "--timeout", "1m")
	})
}

func TestImageOfAPersistentVolumeIsARefusalAsRoot(t *testing.T) {
	onHost(t, func(t *testing.T) {
		const image = k3s + "/db.img"
		h.Build(t, "dir "+k3s, "dir "+localVolume)
		h.RunProgram(t, "mkfs.ext4", "-q", image, "8M")
		device, closeDevice := h.Loop(t, image)
		h.Must(t, unix.Mount(device, localVolume, "ext4", 0, ""))
		closeDevice()
		args := []string{"--remove", k3s, "--empty", kubelet}
		wantRefusal(t, args, image+": it holds a pod's persistent volume")
		runJSON(t, 0, append(args, "--keep", image)...)
		h.WantEntries(t, k3s, "db.img")
	})
}
