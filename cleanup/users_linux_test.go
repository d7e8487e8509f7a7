package cleanup_test

import (
	"os"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

// wantUsers compares each user's How, Path and Device.
func wantUsers(t *testing.T, targets string, want string, opts ...cleanup.Option) []mount.Holder {
	t.Helper()
	users, err := cleanup.Users(t.Context(), targetsOf(targets), opts...)
	var got []string
	for _, u := range users {
		got = append(got, strings.TrimSpace(u.How+" "+u.Path+" "+u.Device))
	}
	if strings.Join(got, ", ") != want || err != nil {
		t.Errorf("got %q, %v, want %q", got, err, want)
	}
	return users
}

func TestEachKindOfReferenceIsAUser(t *testing.T) {
	for kind, want := range map[string]string{
		"map":            "mapping DIR/f",
		"thread-cwd":     "working directory DIR",
		"thread-root":    "root directory DIR",
		"thread-file":    "open file DIR/f",
		"socket":         "bound socket DIR/a socket",
		"socket-deleted": "bound socket DIR/s",
		"socket-symlink": "bound socket DIR/s",
	} {
		for _, kernel := range []string{"openat2", "seccomp"} {
			t.Run(kind+" with "+kernel, func(t *testing.T) {
				h.Run(t, func(t *testing.T) {
					h.Build(t, "file /k/plain/f", "tmpfs /k/volume", "file /k/volume/f", "file /k-backup/f")
					kernels[kernel](t)
					for dir, want := range map[string]string{"/k/plain": want, "/k/volume": want, "/k-backup": ""} {
						holder := h.Holder.Command(t, kind, dir)
						stop := h.Start(t, holder)
						for _, u := range wantUsers(t, "/k", strings.ReplaceAll(want, "DIR", dir)) {
							if u.PID != holder.Process.Pid {
								t.Errorf("got %v", u)
							}
						}
						wantUsers(t, "/k", "", cleanup.Keep("/k/plain", "/k/volume"))
						stop()
						os.Remove("/link")
					}
				})
			})
		}
	}
}

func TestMountsOfOtherNamespacesAreUsers(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		const slave = "mount --make-rslave /; "
		h.Build(t, "dir /k/dir", "tmpfs /k/volume", "dir /k/volume/sub", "dir /mnt")
		for script, want := range map[string]string{
			slave + "mount --bind /k/dir /mnt":        "mount /k/dir /mnt",
			slave + "mount --bind /k/volume/sub /mnt": "mount /k/volume/sub /mnt",
			slave + "mount -t tmpfs own /k/dir":       "mount /k/dir /k/dir",
			slave + "mount --rbind / /mnt":            "",
			slave + "cd /k":                           "",
			"mount --make-rprivate /":                 "",
		} {
			_, stop := h.Namespace(t, script)
			wantUsers(t, "/k/", want)
			stop()
		}
		// The caller's own process is no user, and its visit to a container hides none.
		container, _ := h.Container(t, "/rootfs", "", "/k/dir:/data")
		h.Hold(t, "/k/volume")
		arrived, leave := make(chan bool), make(chan bool)
		defer close(leave)
		go h.In(t, container, func() { arrived <- true; <-leave })
		<-arrived
		if users := wantUsers(t, "/k/", "mount /k/dir /data"); len(users) == 1 && users[0].Namespace == "" {
			t.Errorf("got %v", users)
		}
	})
}

func TestLoopDeviceIsAUserUnlessItGoesWithItsMountAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "dir /k/volume")
		h.RunProgram(t, "mkfs.ext4", "-q", "/k/image", "8M")
		disk, closeDisk := h.Loop(t, "/k/image")
		wantUsers(t, "/k", "loop device /k/image "+disk)
		h.Must(t, unix.Mount(disk, "/k/volume", "ext4", 0, ""))
		closeDisk()
		wantUsers(t, "/k", "")
		h.Must(t, unix.Unmount("/k/volume", 0))

		// This is how the kubelet maps a raw block volume.
		h.Must(t, os.WriteFile("/image", make([]byte, 4096), 0o600))
		disk, _ = h.Loop(t, "/image")
		h.Build(t, "bind "+disk+" /raw/pod")
		lock, _ := h.Loop(t, "/raw/pod")
		wantUsers(t, "/raw", "loop device /raw/pod "+lock)
	})
}

func TestUsersThatCannotBeSeenAreAnError(t *testing.T) {
	for want, blind := range map[string]func(t *testing.T){
		"/proc is not mounted": func(t *testing.T) { h.HideProc(t) },
		"hostPID": func(t *testing.T) {
			h.Build(t, "file /k/pods/ours/etc-hosts", "bind /k/pods/ours/etc-hosts /etc/hosts")
		},
	} {
		t.Run(strings.Trim(want, "/"), func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "dir /k")
				wantUsers(t, "/k", "")
				blind(t)
				_, err := cleanup.Users(t.Context(), targetsOf("/k"))
				h.WantText(t, err, mount.OpFindUsers, want)
			})
		})
	}
}

func TestUsersOfAFakeAreThoseThatItWasGiven(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "dir /k/theirs", "dir /k/kept")
		h.Start(t, h.Sleeper("cd /k/theirs"))
		holder := mount.Holder{How: mount.HowOpenFile, PID: 412}
		fake := mounttest.New("/k/v", "/k/v", "/k/kept").Hold("/k/v", holder).Hold("/k/kept", holder).HoldElsewhere("/k/theirs", holder)
		wantUsers(t, "/k", "open file /k/v, open file /k/theirs", cleanup.WithMounter(fake), cleanup.Keep("/k/kept"))
		wantUsers(t, "/k", "working directory /k/theirs", cleanup.WithMounter(struct{ mount.Mounter }{mount.System()}))
	})
}

func TestCallsThatShareASurveyGetTheirOwnUsers(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		var calls sync.WaitGroup
		for _, dir := range []string{"/a", "/b", "/c"} {
			h.Build(t, "dir "+dir)
			h.Start(t, h.Sleeper("cd "+dir))
		}
		for range 10 {
			for dir, want := range map[string]string{"/a": "working directory /a", "/b": "working directory /b", "/c/": ""} {
				calls.Add(1)
				go func() {
					defer calls.Done()
					wantUsers(t, dir, want)
				}()
			}
		}
		calls.Wait()
	})
}
