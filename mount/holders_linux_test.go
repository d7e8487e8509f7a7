package mount_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func TestHolderNamesItsPodOrService(t *testing.T) {
	for cgroup, want := range map[string]string{
		"0::/kubepods/pod11-22/" + strings.Repeat("0123456789abcdef", 4): `" in container 0123456789ab in pod 11-22 (working directory)`,
		"0::/system.slice/backup.service":                                `" in service backup.service (working directory)`,
		"0::/":                                                           `" (working directory)`,
	} {
		t.Run(want, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "tmpfs /r/v")
				cmd := h.Sleeper("cd /r/v")
				h.Start(t, cmd)
				// Cgroups belong to the whole machine, so the process only seems to be in one.
				h.Must(t, os.WriteFile("/cgroup", []byte(cgroup+"\n"), 0o644))
				seeming := fmt.Sprintf("/proc/%d/cgroup", cmd.Process.Pid)
				h.Must(t, unix.Mount("/cgroup", seeming, "", unix.MS_BIND, ""))
				h.WantText(t, h.WantBusy(t, "/r", "/r/v"), want)
				h.Must(t, unix.Unmount(seeming, 0))
			})
		})
	}
}

func TestHoldersAreNamed(t *testing.T) {
	for _, filtered := range []bool{false, true} {
		t.Run(fmt.Sprint("filtered=", filtered), func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				type holder struct {
					how string
					cmd *exec.Cmd
				}
				want := map[string]holder{
					"/r/copy": {"working directory", h.Sleeper("mount --make-rslave /; cd /r/copy")},
					"/r/cwd":  {"working directory", h.Sleeper("cd /r/cwd")},
					"/r/file": {"open file", h.Sleeper("exec 5</r/file/f")},
				}
				for name, how := range map[string]string{
					"map": "mapping", "thread-cwd": "working directory", "thread-root": "root directory", "thread-file": "open file",
					"socket": "bound socket", "socket-relative": "bound socket", "socket-deleted": "bound socket",
					"socket-network": "bound socket", "socket-symlink": "bound socket",
				} {
					want["/r/"+name] = holder{how, h.Holder.Command(t, name, "/r/"+name)}
				}
				want["/r/copy"].cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS}
				want["/r/socket-network"].cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET}
				if filtered {
					h.Must(t, h.Filter(unix.SECCOMP_RET_KILL_PROCESS, unix.SYS_KCMP, unix.SYS_PIDFD_GETFD))
				}
				// The same files, by another mount.
				h.Build(t, "file /src/f")
				h.Start(t, h.Sleeper("cd /src; exec 5</src/f"))
				bystander, err := net.Listen("unix", "/src/bystander")
				h.Must(t, err)
				defer bystander.Close()

				for path, holder := range want {
					h.Build(t, "bind /src "+path)
					stop := h.Start(t, holder.cmd)
					failure := h.WantBusy(t, "/r", path)
					stop()
					h.Must(t, mount.UnmountTree(t.Context(), "/r"))
					_ = os.Remove("/src/s")
					got := failure.Holders
					if filtered && failure.Path == "/r/socket-symlink" {
						h.WantText(t, failure, "no holder was found", "sockets could be told only by the names")
					} else if len(got) != 1 || got[0].PID != holder.cmd.Process.Pid || got[0].How != holder.how || got[0].Command == "" ||
						(got[0].Namespace != "") != (failure.Path == "/r/copy") || failure.Hint != "stop what uses it, or pass Detach" {
						t.Errorf("got %v, want PID %d (%s)", failure, holder.cmd.Process.Pid, holder.how)
					}
				}
			})
		})
	}
}

func TestHolderWhoseFirstThreadHasEnded(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r/v", "file /r/v/f")
		cmd := h.HeadlessMapper(t, "/r/v")
		h.Start(t, cmd)
		h.Eventually(t, "the thread to end", func() bool {
			_, err := os.Readlink("/proc/" + strconv.Itoa(cmd.Process.Pid) + "/cwd")
			return err != nil
		})
		h.WantText(t, h.WantBusy(t, "/r", "/r/v"), fmt.Sprint("held by PID ", cmd.Process.Pid, " "))
	})
}

func TestMappingOfALayerBeneathIsNoHolderAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.NeedRoot(t, "map_files")
		h.Build(t, "file /r/v/f")
		h.Start(t, h.Holder.Command(t, "map", "/r/v"))
		h.Build(t, "tmpfs /r/v")
		h.Hold(t, "/r/v")
		if got := h.WantBusy(t, "/r", "/r/v").Holders; len(got) != 1 || got[0].PID != os.Getpid() {
			t.Errorf("got %v, want this process alone", got)
		}
	})
}

func TestFileRegisteredWithARingIsNamedWhereTheKernelTells(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r/v", "file /r/v/f")
		if _, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, 0, 0, 0); errno == unix.ENOSYS || errno == unix.EPERM {
			h.Skip(t, "io_uring is turned off")
		}
		cmd := h.Holder.Command(t, "ring", "/r/v")
		h.Start(t, cmd)
		want, info := "no holder was found", exec.Command("/bin/sh", "-c", fmt.Sprintf("cat /proc/%d/fdinfo/*", cmd.Process.Pid))
		if listing, _ := info.Output(); strings.Contains(string(listing), "/r/v/f") {
			want = fmt.Sprint("held by PID ", cmd.Process.Pid, " ")
		}
		h.WantText(t, h.WantBusy(t, "/r", "/r/v"), want)
	})
}

func TestLoopDeviceIsNamedAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /r/v")
		h.Must(t, os.WriteFile("/r/v/image", make([]byte, 1<<16), 0o600))
		device, _ := h.Loop(t, "/r/v/image")
		failure := h.WantBusy(t, "/r", "/r/v")
		if !slices.Contains(failure.Holders, mount.Holder{How: "loop device", Device: device}) {
			t.Errorf("got %v, want %s", failure, device)
		}
		h.WantText(t, failure, "losetup -d", "!Detach")
	})
}

func TestScanAsksAHungMountNothingAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /backing/f")
		server := fusetest.Mount(t, "/backing", "/r/v")
		for _, cmd := range []*exec.Cmd{h.Holder.Command(t, "socket", "/r/v"), h.Holder.Command(t, "map", "/r/v"), h.Holder.Command(t, "thread-cwd", "/r/v")} {
			h.Start(t, cmd)
		}
		server.Stall()
		defer server.Resume()
		h.WantText(t, h.WantBusy(t, "/r", "/r/v"), "(bound socket)", "(mapping)", "(working directory)")
	})
}

func TestBlindScanSaysWhy(t *testing.T) {
	busy := func(test func(t *testing.T)) func(t *testing.T) {
		return func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "tmpfs /r/v")
				h.Hold(t, "/r/v")
				test(t)
			})
		}
	}
	t.Run("PID namespace", busy(func(t *testing.T) {
		cmd := explainProgram.Command(t, "/r", "own proc")
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID}
		defer func() { h.Must(t, unix.Unmount("/proc", unix.MNT_DETACH)) }()
		h.WantText(t, h.Printed(t, cmd), "no holder was found", "outside this PID namespace", "on the host", "!stop what uses it", "!no right")
	}))
	t.Run("no right", busy(func(t *testing.T) {
		h.OnOwnThread(t, func() {
			h.Must(t, unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_SYS_PTRACE, 0, 0, 0))
			h.WantText(t, h.Printed(t, explainProgram.Command(t, "/r")), "no holder was found", "no right to look")
		})
	}))
	t.Run("time", busy(func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		err := mount.UnmountTree(ctx, "/r", mount.RetryBusy(time.Hour), mount.OnEvent(func(mount.Event) { cancel() }))
		h.WantText(t, err, "no holder was found", "time ran out")
	}))
}

func TestLoopDeviceWithADeletedFileIsNamedAsRoot(t *testing.T) {
	for name, c := range map[string]struct{ bind, backing, image string }{
		"in the mount":      {"tmpfs /r/v", "/r/v/image", "/r/v/image"},
		"in a directory":    {"tmpfs /r/v", "/r/v/d/image", "/r/v/d/image"},
		"the mount of it":   {"bind /src/image /r/v", "/r/v", "/src/image"},
		"in a deleted bind": {"bind /src /r/v", "/r/v/image", "/src/image"},
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "file /src/image", c.bind)
				h.Mkdir(t, filepath.Dir(c.image))
				h.Must(t, os.WriteFile(c.image, make([]byte, 1<<16), 0o600))
				device, _ := h.Loop(t, c.backing)
				h.Must(t, errors.Join(os.Remove(c.image), os.RemoveAll("/src")))
				if failure := h.WantBusy(t, "/r", "/r/v"); !slices.Contains(failure.Holders, mount.Holder{How: "loop device", Device: device}) {
					t.Errorf("got %v, want %s", failure, device)
				}
			})
		})
	}
}

// emptyEROFS is a superblock, and a root directory with no entries in the next block.
func emptyEROFS() []byte {
	const superblock, root = 1024, 4096
	image := make([]byte, 2*root)
	binary.LittleEndian.PutUint32(image[superblock:], 0xe0f5e1e2)
	image[superblock+12], image[superblock+36], image[superblock+40] = 12, 2, 1 // log2 of the block size, blocks, first of the inodes
	binary.LittleEndian.PutUint16(image[root+4:], unix.S_IFDIR|0o755)
	image[root+6] = 2 // links
	return image
}

func TestFileBackedMountIsNamedAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.NeedRoot(t, "EROFS")
		h.MountImage(t, "ext4", "/r/v")
		h.Build(t, "dir /image")
		h.Expect("/image")
		h.Must(t, os.WriteFile("/r/v/image", emptyEROFS(), 0o600))
		err := unix.Mount("/r/v/image", "/image", "erofs", unix.MS_RDONLY, "")
		if errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ENOTBLK) { // before Linux 6.12 nothing can hold it that way
			h.Must(t, mount.UnmountTree(t.Context(), "/r"))
			return
		}
		h.Must(t, err)
		h.WantText(t, h.WantBusy(t, "/r", "/r/v"), "held by file-backed mount /image", "!Detach")
		h.Must(t, errors.Join(mount.UnmountTree(t.Context(), "/image"), mount.UnmountTree(t.Context(), "/r")))
	})
}

func TestStuckProcessCostsOneThreadAndHidesNoOtherAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /backing/f", "file /backing/g", "file /src/f")
		server := fusetest.Mount(t, "/backing", "/other/fuse")
		stuck := h.Holder.Command(t, "stuck-map", "/other/fuse")
		h.Start(t, stuck)
		server.Stall()
		defer server.Resume()
		h.Write(t, "/other/lock")
		h.Eventually(t, "a read of its mappings to block", func() bool {
			reader := exec.CommandContext(h.Deadline(t, time.Second), "/bin/cat", fmt.Sprint("/proc/", stuck.Process.Pid, "/maps"))
			return reader.Run() != nil && !reader.ProcessState.Exited()
		})
		var descriptors int
		for i := range 12 {
			root := fmt.Sprint("/r/", i)
			h.Build(t, "bind /src "+root)
			stop := h.Start(t, h.Holder.Command(t, "map", root)) // its mappings are read after the stuck one's
			h.WantText(t, h.WantBusy(t, root, root), "(mapping)")
			if stop(); i == 0 {
				descriptors = len(h.Descriptors())
			}
		}
		h.Eventually(t, "the later scans to have left nothing behind", func() bool { return len(h.Descriptors()) <= descriptors })
	})
}

func TestConcurrentCallsAmongManyProcessesEachNameTheirHolder(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		bystanders, busy := 1500, 50
		if testing.Short() {
			bystanders, busy = 30, 10
		}
		for range bystanders {
			pid, err := syscall.ForkExec("/bin/sleep", []string{"sleep", "3600"}, &syscall.ProcAttr{Files: []uintptr{2, 2, 2}})
			h.Must(t, err)
			defer func() {
				h.Must(t, unix.Kill(pid, unix.SIGKILL))
				_, _ = unix.Wait4(pid, nil, 0, nil)
			}()
		}
		holders := map[string]int{}
		for i := range busy {
			root := fmt.Sprint("/r/", i)
			h.Build(t, "tmpfs "+root)
			cmd := h.Sleeper("exec 3>" + root + "/f")
			h.Start(t, cmd)
			holders[root] = cmd.Process.Pid
		}
		// All must be named in the same burst, which they can be only if the calls share the work.
		h.Eventually(t, "a burst in which each call names its holder", func() bool {
			var calls sync.WaitGroup
			var named atomic.Int32
			for root, pid := range holders {
				calls.Add(1)
				go func() {
					defer calls.Done()
					failure := new(mount.Error)
					errors.As(mount.UnmountTree(t.Context(), root, mount.RetryBusy(0)), &failure)
					if len(failure.Holders) == 1 && failure.Holders[0].PID == pid {
						named.Add(1)
					}
				}()
			}
			calls.Wait()
			return int(named.Load()) == busy
		})
	})
}

func TestHolderIsNamedThoughItsFileHasNoUsablePath(t *testing.T) {
	for name, hold := range map[string]func(t *testing.T) *exec.Cmd{
		"longer than PATH_MAX":          func(t *testing.T) *exec.Cmd { return h.Holder.Command(t, "long-path", "/r/v") },
		"a file that is moved out":      func(*testing.T) *exec.Cmd { return h.Sleeper("exec 3</r/v/d/f; mv /src/d /moved") },
		"a directory that is moved out": func(*testing.T) *exec.Cmd { return h.Sleeper("cd /r/v/d; mv /src/d /moved") },
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "file /src/d/f", "bind /src /r/v")
				cmd := hold(t)
				h.Start(t, cmd)
				if got := h.WantBusy(t, "/r", "/r/v").Holders; len(got) != 1 || got[0].PID != cmd.Process.Pid {
					t.Errorf("got %v, want PID %d", got, cmd.Process.Pid)
				}
			})
		})
	}
}
