package cleanup_test

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
)

func TestMain(m *testing.M) {
	h.Main(m, fusetest.Program, h.Holder, removerProgram, removeProgram, teardownProgram, detachProgram, oldKernelProgram, outOfMemoryProgram)
}

// kernels leave one way each of telling mounts apart.
var kernels = map[string]func(t *testing.T){
	"openat2": func(*testing.T) {},
	"fdinfo": func(t *testing.T) {
		h.Block(t, unix.ENOSYS, unix.SYS_OPENAT2, unix.SYS_STATX, unix.SYS_STATMOUNT, unix.SYS_NAME_TO_HANDLE_AT)
	},
	"seccomp": func(t *testing.T) {
		h.Block(t, unix.EPERM, unix.SYS_OPENAT2, unix.SYS_STATX, unix.SYS_STATMOUNT, unix.SYS_NAME_TO_HANDLE_AT)
	},
	"handle": func(t *testing.T) {
		h.HideProc(t)
		h.Block(t, unix.ENOSYS, unix.SYS_OPENAT2, unix.SYS_STATX, unix.SYS_STATMOUNT)
	},
	"statx": func(t *testing.T) {
		h.HideProc(t)
		h.Block(t, unix.EPERM, unix.SYS_OPENAT2, unix.SYS_STATMOUNT, unix.SYS_NAME_TO_HANDLE_AT)
	},
}

// onEachKernel builds a layout and runs a test once for each fallback.
func onEachKernel(t *testing.T, build, test func(t *testing.T)) {
	t.Helper()
	for name, restrict := range kernels {
		t.Run(name, func(t *testing.T) {
			h.Run(t, func(t *testing.T) {
				build(t)
				restrict(t)
				test(t)
			})
		})
	}
}

func layout(lines ...string) func(*testing.T) {
	return func(t *testing.T) { h.Build(t, lines...) }
}

// scaled shrinks a size for the emulated guest and the race detector.
func scaled(n int) int {
	if testing.Short() {
		return n / 20
	}
	return n
}
