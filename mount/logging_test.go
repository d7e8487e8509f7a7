package mount_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"log/slog"
	"strings"
	"syscall"
	"testing"

	"go.uber.org/multierr"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

type fields struct {
	Op, Kind, Path, FSType, Error, Hint string
	Holders                             []mount.Holder
}

func asJSON(t *testing.T, value slog.LogValuer) (fields, string) {
	t.Helper()
	var output bytes.Buffer
	slog.New(slog.NewJSONHandler(&output, nil)).Info("", "value", value)
	var line struct{ Value fields }
	h.Must(t, json.Unmarshal(output.Bytes(), &line))
	return line.Value, output.String()
}

func TestErrorLogsAsFields(t *testing.T) {
	holder := mount.Holder{How: "open file", PID: 412, Command: "postgres"}
	got, _ := asJSON(t, &mount.Error{Op: "unmount", Path: "/a \"b\"\n", Err: syscall.EBUSY, Hint: "wait", Holders: []mount.Holder{holder}})
	if got.Op != "unmount" || got.Path != "/a \"b\"\n" || got.Error != syscall.EBUSY.Error() || got.Hint != "wait" || len(got.Holders) != 1 || got.Holders[0] != holder {
		t.Errorf("got %+v", got)
	}
}

func TestEventLogsAsFieldsWithoutTheSource(t *testing.T) {
	got, line := asJSON(t, mount.Event{Kind: mount.Retrying, Mount: mount.Mount{Path: "/v", FSType: "cifs", Source: "//user:secret@server"}, Err: syscall.EBUSY})
	if got.Kind != "retrying" || got.Path != "/v" || got.FSType != "cifs" || got.Error != syscall.EBUSY.Error() || strings.Contains(line, "secret") {
		t.Errorf("got %s", line)
	}
}

func TestWithoutHintsChangesNothingElse(t *testing.T) {
	fake := mounttest.New("/teardown-fake/a", "/teardown-fake/b").Busy("/teardown-fake/a", -1).Busy("/teardown-fake/b", -1)
	err := mount.UnmountTree(t.Context(), "/teardown-fake", mount.WithMounter(fake), mount.RetryBusy(0))
	bare := mount.WithoutHints(err)
	h.WantError(t, bare, syscall.EBUSY, mount.ErrMountsRemain)
	h.WantFailures(t, bare, "/teardown-fake/a", "/teardown-fake/b")
	if strings.Contains(bare.Error(), "Detach") || strings.Count(err.Error(), "Detach") != 2 {
		t.Errorf("got %q from %q", bare, err)
	}
	foreign := errors.New("foreign")
	if mount.WithoutHints(nil) != nil || !errors.Is(mount.WithoutHints(multierr.Append(foreign, err)), foreign) {
		t.Error("it changed an error that has no hint")
	}
}

func TestForOperatorChangesOnlyTheAdviceAboutOptions(t *testing.T) {
	fake := mounttest.New("/teardown-fake/a", "/teardown-fake/b").Busy("/teardown-fake/a", -1).Fail("/teardown-fake/b", syscall.EPERM)
	err := mount.UnmountTree(t.Context(), "/teardown-fake", mount.WithMounter(fake), mount.RetryBusy(0))
	plain := mount.ForOperator(err)
	h.WantError(t, plain, syscall.EBUSY, syscall.EPERM, mount.ErrMountsRemain)
	h.WantText(t, plain, "stop what uses it", "CAP_SYS_ADMIN", "!Detach")
	h.WantText(t, err, "stop what uses it, or pass Detach")

	own := &mount.Error{Err: syscall.EIO, Hint: "wait, or pass Detach"}
	for _, unchanged := range []error{plain, mount.WithoutHints(err), own, errors.New("foreign, or pass Detach")} {
		if got := mount.ForOperator(unchanged); got.Error() != unchanged.Error() {
			t.Errorf("got %q from %q", got, unchanged)
		}
	}
	if got := mount.ForOperator(nil); got != nil {
		t.Errorf("got %v from nil", got)
	}
}
