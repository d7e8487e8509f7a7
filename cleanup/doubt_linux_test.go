package cleanup_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

// These tests are about surveys that could not see everything.

func TestCrowdOfCallsDetachesOnlyTheIdleMounts(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		calls := scaled(900)
		target := func(i int) string { return fmt.Sprint("/k/", i) }
		isBusy := func(i int) bool { return i%9 != 0 }
		for i := range calls {
			h.Mkdir(t, target(i))
		}
		var kubelet *exec.Cmd
		h.OnOwnThread(t, func() {
			h.Must(t, errors.Join(unix.Unshare(unix.CLONE_NEWNS), unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, "")))
			for i := range scaled(9600) {
				h.Build(t, "tmpfs "+target(i))
			}
			kubelet = h.Sleeper("")
			for i := range calls {
				if isBusy(i) {
					file, err := os.Create(target(i) + "/data")
					h.Must(t, err)
					defer file.Close()
					kubelet.ExtraFiles = append(kubelet.ExtraFiles, file)
				}
			}
			h.Start(t, kubelet)
		})
		var group sync.WaitGroup
		for i := range calls {
			group.Add(1)
			go func() {
				defer group.Done()
				err := cleanup.RemoveMountPoint(t.Context(), target(i), atOnce)
				_, missing := os.Stat(target(i))
				if errors.Is(err, unix.EBUSY) != isBusy(i) || (missing == nil) != isBusy(i) {
					t.Errorf("%s: got %v, and then %v", target(i), err, missing)
				}
			}()
		}
		group.Wait()
	})
}

var removerProgram = h.Program{Name: "remover", Main: func(args []string) error {
	fmt.Println(removers[args[0]](context.Background()))
	return nil
}}

// withoutPtrace calls one of the removers in a process that may not look at the others' files.
func withoutPtrace(t *testing.T, remover string) (printed error) {
	t.Helper()
	h.OnOwnThread(t, func() {
		h.Must(t, unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_SYS_PTRACE, 0, 0, 0))
		printed = h.Printed(t, removerProgram.Command(t, remover))
	})
	return printed
}

func TestProcessThatCannotBeInspectedMayBeAUser(t *testing.T) {
	for name := range removers {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "dir /k/pod/v")
				buildCrowd(t)
				kubelet, stop := h.Namespace(t, kubeletsOwn)
				h.WantText(t, withoutPtrace(t, name), unix.EBUSY.Error(), "CAP_SYS_PTRACE", `"sleep"`, "pass Detach")
				h.In(t, kubelet, func() { h.WantMounts(t, "/k", "/k/pod/v") })
				stop()

				// Neither a stale copy nor a namespace without a mount there is in doubt.
				h.Build(t, "tmpfs /k/pod/v")
				h.Namespace(t, "mount --make-rprivate /")
				h.Namespace(t, "mount --make-rslave /")
				h.Must(t, unix.Unmount("/k/pod/v", 0))
				h.WantText(t, withoutPtrace(t, name), "<nil>")
				h.WantGone(t, "/k/pod/v")
			})
		})
	}
}

func TestContainerThatCannotBeInspectedKeepsItsFiles(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /k/pod/scratch/data")
		_, stop := h.Container(t, "/rootfs", "", "/k/pod/scratch:/data")
		h.WantText(t, withoutPtrace(t, "Teardown"), `"/k/pod/scratch"`, "IgnoreDependentMounts")
		h.WantFiles(t, "/k/pod/scratch/data")
		stop()
		h.WantText(t, withoutPtrace(t, "Teardown"), "<nil>")
	})
}

func TestVolumeThatIsBusyOnTheHostKeepsTheFilesBesideIt(t *testing.T) {
	for name, with := range map[string]cleanup.Option{"by default": atOnce, "ignoring dependents": ignoring} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "tmpfs /k/pod/v", "file /k/pod/vol_data.json")
				stop := h.Start(t, h.Sleeper("exec 3>/k/pod/v/data"))
				unit, _ := h.Namespace(t, "mount --make-rslave /")
				tearDown := func() (err error) {
					h.In(t, unit, func() { err = cleanup.Teardown(t.Context(), "/k/pod", atOnce, with) })
					return err
				}
				for range 2 { // the first call takes the unit's own copy
					h.WantError(t, tearDown(), unix.EBUSY, mount.ErrMountsRemain)
					h.WantFiles(t, "/k/pod/vol_data.json")
				}
				stop()
				h.Must(t, tearDown())
				h.WantGone(t, "/k/pod")
			})
		})
	}
}

func TestErrorForAStrayFileUnderAStackSaysThatItIsMounted(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /k/v/stray", "tmpfs /staging", "bind /staging /k/v", "tmpfs /staging", "file /staging/data")
		err := cleanup.RemoveMountPoint(t.Context(), "/k/v")
		h.WantError(t, err, unix.ENOTEMPTY, mount.ErrMountsRemain)
		if text := h.WantFailures(t, err, "/k/v")[0].Err.Error(); !strings.HasPrefix(text, "it is still mounted") {
			t.Errorf("got %q", text)
		}
		h.WantFiles(t, "/k/v/data")

		h.Must(t, cleanup.Teardown(t.Context(), "/k/v")) // as the hint says
		h.WantGone(t, "/k/v")
		h.WantFiles(t, "/staging/data")
	})
}

// stickProcesses leaves processes with their memory maps locked, which blocks every reader of their mappings.
func stickProcesses(t *testing.T, count int, start func(*exec.Cmd)) {
	t.Helper()
	var servers []*fusetest.Server
	var stuck []*exec.Cmd
	h.Build(t, "file /backing/f", "file /backing/g")
	for i := range count { // a mount for each, or they would wait for each other's pages instead
		path := fmt.Sprint("/other/", i)
		servers = append(servers, fusetest.Mount(t, "/backing", path))
		stuck = append(stuck, h.Holder.Command(t, "stuck-map", path))
		start(stuck[i])
	}
	for _, server := range servers {
		server.Stall()
		t.Cleanup(server.Resume)
	}
	h.Write(t, "/other/lock")
	for _, cmd := range stuck {
		h.Eventually(t, "a read of its mappings to block", func() bool {
			reader := exec.CommandContext(h.Deadline(t, slowEvent()*3), "/bin/cat", fmt.Sprint("/proc/", cmd.Process.Pid, "/maps"))
			return reader.Run() != nil && !reader.ProcessState.Exited()
		})
	}
}

func TestUnrelatedStuckProcessesAreNotWaitedForAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /k/pod/v")
		h.Namespace(t, "mount --make-rprivate /")
		stickProcesses(t, max(scaled(10), 1), func(cmd *exec.Cmd) { h.Start(t, cmd) })
		descriptors := len(h.Descriptors())
		h.Must(t, cleanup.Teardown(t.Context(), "/k"))
		h.WantGone(t, "/k")
		h.Eventually(t, "no read to be left blocked", func() bool { return len(h.Descriptors()) <= descriptors })
	})
}

func TestStuckProcessMayBeAUserExceptOfAStaleCopyAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "tmpfs /k/pod/v", "tmpfs /private", "private /private", "tmpfs /private/v")
		stickProcesses(t, 1, func(cmd *exec.Cmd) {
			cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS}
			h.Start(t, cmd)
			h.In(t, fmt.Sprint("/proc/", cmd.Process.Pid, "/ns/mnt"), func() {
				h.Must(t, unix.Mount("", "/", "", unix.MS_SLAVE, ""))
				h.Build(t, "tmpfs /k/own")
			})
		})
		ctx := h.Deadline(t, time.Minute)
		h.Must(t, cleanup.RemoveMountPoint(ctx, "/private/v", atOnce))
		err := cleanup.RemoveMountPoint(ctx, "/k/own", atOnce)
		h.WantError(t, err, unix.EBUSY)
		h.WantText(t, err, "stuck")
		h.Must(t, cleanup.RemoveMountPoint(ctx, "/k/own", cleanup.WithUnmount(mount.Detach(mount.AsFallback))))
	})
}

// The chroot's table does not say where the chroot lies in its filesystem.
func TestMountInUseElsewhereIsFoundFromAChroot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "dir /jail/k/v", "dir /jail/k/idle")
		h.Namespace(t, "mount --make-rslave /; mount -t tmpfs v /jail/k/v; mount -t tmpfs v /jail/k/idle; cd /jail/k/v")
		h.OnOwnThread(t, func() {
			h.Must(t, unix.Chroot("/jail"))
			h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/k"), "/k/v")
		})
		h.WantEntries(t, "/jail/k", "v")
	})
}

// The survey reads a sandboxed service's long table only as far as the mounts that the service uses.
func TestMountInUseAtTheEndOfALongTableIsFound(t *testing.T) {
	for name, use := range map[string]string{
		"an open file":  "exec 3>/k/pod/v/data",
		"a mount in it": "mkdir /k/pod/v/inner; mount --move /early /k/pod/v/inner; cd /k/pod/v/inner",
		"a program":     "cp /bin/sleep /k/pod/v/sleep; PATH=/k/pod/v",
	} {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				h.Build(t, "dir /k/pod/v", "dir /k/idle", "tmpfs /top", "private /top", "tmpfs /top/early", "link /early /top/early")
				buildCrowd(t)
				service, _ := h.Namespace(t, "mount --make-rslave /; mount -t tmpfs v /k/idle; mount -t tmpfs v /k/pod/v; "+use)
				h.Eventually(t, "the service to have started", func() bool {
					program, _ := os.Readlink(strings.TrimSuffix(service, "ns/mnt") + "exe")
					return !strings.HasSuffix(program, "sh")
				})
				h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/k"), "/k/pod/v")
				h.WantEntries(t, "/k", "pod")
			})
		})
	}
}

func TestMountThatArrivesElsewhereDuringTheRemovalIsNotDetached(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		// The files of a directory go before its subdirectories, and each waits for the one before it to be reported.
		h.Build(t, "file /k/a", "file /k/b", "dir /k/pod/v")
		arrive := sync.OnceFunc(func() { h.Namespace(t, kubeletsOwn) })
		h.WantFailures(t, cleanup.SafeRemoveAll(t.Context(), "/k", cleanup.OnEvent(func(cleanup.Event) { arrive() })), "/k/pod/v")
	})
}

// buildCrowd makes the table long. A process that inherited a file of the machine would have its whole
// table read, because no table on this host lists that file's mount.
func buildCrowd(t *testing.T) {
	t.Helper()
	h.Must(t, unix.CloseRange(3, math.MaxInt32, unix.CLOSE_RANGE_CLOEXEC))
	for i := range 600 {
		h.Build(t, fmt.Sprint("tmpfs /crowd/", i))
	}
}

func TestIdleVolumeAtTheEndOfAContainersLongTableIsFound(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "file /k/scratch/data")
		buildCrowd(t)
		pod, _ := h.Container(t, "/rootfs", "", "/crowd:/crowd", "/k/scratch:/data")
		wantStoredIn(t, cleanup.SafeRemoveAll(t.Context(), "/k"), pod, "/k/scratch")
	})
}

func TestMountThatOnlyTheKernelUsesAtTheEndOfALongTableIsFoundAsRoot(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		h.Build(t, "dir /k/pod/v")
		buildCrowd(t)
		service, _ := h.Namespace(t, "mount --make-rslave /; mount -t tmpfs v /k/pod/v; echo >/k/pod/v/disk")
		var device string
		h.In(t, service, func() { device, _ = h.Loop(t, "/k/pod/v/disk") })
		h.WantText(t, cleanup.RemoveMountPoint(t.Context(), "/k/pod/v", atOnce), "loop device "+device)
	})
}
