package kubemount_test

import (
	"errors"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/kubemount"
)

// The callers of the cleanup functions cannot give a guard, so no error may name one.
func TestMounterThatDisagreesIsNotReportedAsAGuard(t *testing.T) {
	errCheck := errors.New("the check failed")
	for name, c := range map[string]struct {
		mounter script
		want    error
	}{
		"still mounted": {script{layers: 2}, mount.ErrMountsRemain},
		"cannot tell":   {script{layers: 1, checkErr: errCheck}, errCheck},
	} {
		for kind, path := range map[string]string{"directory": "/k/target", "link": "/k/link"} {
			t.Run(name+" "+kind, func(t *testing.T) {
				h.Run(t, func(t *testing.T) {
					h.Build(t, "tmpfs /k/target", "link /k/link target")
					mounter := &syscalls{c.mounter, func(path string) error { return unix.Unmount(path, 0) }}
					err := kubemount.CleanupMountPoint(path, mounter, false)
					h.WantError(t, err, c.want)
					if errors.Is(err, cleanup.ErrGuardRefused) || strings.Contains(err.Error(), "guard") {
						t.Errorf("a guard is blamed: %v", err)
					}
					h.WantEntries(t, "/k", "link", "target")
				})
			})
		}
	}
}
