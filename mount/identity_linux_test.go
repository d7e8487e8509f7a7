package mount_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func eachKernel(t *testing.T, test func(t *testing.T, kernel string)) {
	t.Helper()
	for kernel := range h.Kernels {
		t.Run(kernel, func(t *testing.T) { test(t, kernel) })
	}
}

func hasUniqueIDs(kernel string) bool { return kernel != "old" && h.KernelAtLeast(6, 8) }

// uniqueID asks the kernel for the unique ID of the mount at path, and returns 0 if it gives none.
func uniqueID(path string) uint64 {
	var st unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_MNT_ID_UNIQUE, &st); err != nil || st.Mask&unix.STATX_MNT_ID_UNIQUE == 0 {
		return 0
	}
	return st.Mnt_id
}

func TestSuccessorWithTheSameIDIsJudgedAnew(t *testing.T) {
	eachKernel(t, func(t *testing.T, kernel string) {
		eachWay(t, func(t *testing.T, way mount.Option) {
			h.Must(t, h.Kernels[kernel]())
			h.Build(t, "dir /kept", "tmpfs /other")
			first := "bind /first /r/v"
			if !hasUniqueIDs(kernel) {
				first = "bind /other /r/v" // only the device tells them apart there
			}
			for _, when := range []mount.When{mount.Never, mount.FromStart} {
				h.Eventually(t, "a mount to inherit an ID", func() (sameID bool) {
					h.Build(t, first, "private /r/v")
					swap := sync.OnceFunc(func() { sameID = h.Replace(t, "/r/v", func() { h.Build(t, "bind /kept /r/v") }) })
					afterTheLook := mount.Keep(func(m mount.Mount) bool { swap(); return m.FSRoot == "/kept" })
					h.Must(t, mount.UnmountTree(t.Context(), "/r", way, afterTheLook, mount.Detach(when)))
					h.WantMounts(t, "/r", "/r/v")
					h.Must(t, unix.Unmount("/r/v", 0))
					return sameID
				})
			}
		})
	})
}

func TestUniqueIDsAreTheKernelsWhileMountsChange(t *testing.T) {
	eachKernel(t, func(t *testing.T, kernel string) {
		h.Run(t, func(t *testing.T) {
			h.Build(t, "tmpfs /r/a", "tmpfs /r/a/b", "tmpfs /r/c", "dir /churn")
			h.Must(t, h.Kernels[kernel]())
			check := func() {
				listed, err := mount.List(t.Context(), "/r")
				if len(listed) != 3 || err != nil {
					t.Fatalf("got %v, %v", listed, err)
				}
				for _, m := range listed {
					if want := uniqueID(m.Path); m.UniqueID != want || (want != 0) != hasUniqueIDs(kernel) {
						t.Fatalf("got %+v, want %d", m, want)
					}
				}
			}
			check()
			defer churn(t, 50*time.Microsecond)()
			for range 100 {
				check()
			}
		})
	})
}

// racerProgram tears /r down for each line that it reads.
var racerProgram = h.Program{Name: "racer", Main: func(args []string) error {
	err := h.Kernels[args[0]]()
	fmt.Println("ready")
	for orders := bufio.NewScanner(os.Stdin); err == nil && orders.Scan(); {
		fmt.Println(mount.UnmountTree(context.Background(), "/r"))
	}
	return err
}}

func TestTwoProcessesUnmountNoLowerLayerBeforeItsMakeSlave(t *testing.T) {
	eachKernel(t, func(t *testing.T, kernel string) {
		h.Run(t, func(t *testing.T) {
			var orders []io.Writer
			var answers []*bufio.Scanner
			for range 2 {
				cmd := racerProgram.Command(t, kernel)
				stdin, err := cmd.StdinPipe()
				h.Must(t, err)
				stdout, err := cmd.StdoutPipe()
				h.Must(t, errors.Join(err, cmd.Start()))
				t.Cleanup(func() { h.Must(t, errors.Join(stdin.Close(), cmd.Wait())) })
				orders, answers = append(orders, stdin), append(answers, bufio.NewScanner(stdout))
				answers[len(answers)-1].Scan()
			}
			h.Build(t, "tmpfs /host")
			for i := range 8 {
				h.Build(t, fmt.Sprint("tmpfs /host/", i))
			}
			host, rounds := h.Mounts(t, "/host"), 300
			if testing.Short() {
				rounds = 10
			}
			for ; rounds > 0 && !t.Failed(); rounds-- {
				h.Build(t, "rbind /host /r/host")
				for _, path := range host[1:] {
					h.Build(t, "private /r"+path, "tmpfs /r"+path)
				}
				for _, order := range orders {
					fmt.Fprintln(order)
				}
				for _, answer := range answers {
					if answer.Scan(); answer.Text() != "<nil>" {
						t.Errorf("got %q", answer.Text())
					}
				}
				h.WantMounts(t, "/host", host...)
			}
		})
	})
}

func TestRootThatAHandlerReplacesIsNotTakenForTheResolvedOne(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "tmpfs /a/k/v", "tmpfs /b/k/volume")
		h.Expect("/old")
		swap := sync.OnceFunc(func() { h.Must(t, errors.Join(os.Rename("/a", "/old"), os.Rename("/b", "/a"))) })
		h.Expect("/a")
		h.WantError(t, mount.UnmountTree(t.Context(), "/a/k", way, mount.OnEvent(func(mount.Event) { swap() })), unix.ESTALE)
		h.WantMounts(t, "/old")
		h.WantMounts(t, "/a", "/a/k/volume")
	})
}

func TestRootWhoseFilesystemSomebodyUnmountsIsDone(t *testing.T) {
	eachWay(t, func(t *testing.T, way mount.Option) {
		h.Build(t, "dir /k/r", "tmpfs /k", "tmpfs /k/r/v")
		h.Must(t, mount.UnmountTree(t.Context(), "/k/r", way, mount.OnEvent(func(mount.Event) { h.Must(t, unix.Unmount("/k", 0)) })))
		h.WantMounts(t, "/k")
	})
}
