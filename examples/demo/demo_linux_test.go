package main

import (
	"context"
	"strings"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

func TestMain(m *testing.M) { h.Main(m) }

func TestStoryOnTheKernel(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		var out strings.Builder
		h.Must(t, onKernel(&out))
		if strings.Count(out.String(), "ok:") != 6 || !strings.Contains(out.String(), "held by PID 1") {
			t.Errorf("got:\n%s", &out)
		}
	})
}

func TestStoryOnTheFake(t *testing.T) {
	var out strings.Builder
	h.Must(t, onFake(&out))
	if strings.Count(out.String(), "ok:") != 6 {
		t.Errorf("got:\n%s", &out)
	}
}

// lazy never lets a mount be busy, as the loops that lose data do not.
type lazy struct{ fake }

func (l lazy) Unmount(ctx context.Context, m mount.Mount, _ mount.Mode) error {
	return l.fake.Unmount(ctx, m, mount.Mode{Detach: true})
}

func TestStoryFailsWhenAClaimIsUntrue(t *testing.T) {
	dir := t.TempDir()
	err := node{&strings.Builder{}, dir + "/kubelet", dir + "/disk", lazy{fake{mounttest.New()}}}.play(t.Context())
	if err == nil || !strings.Contains(err.Error(), "untrue: it deleted nothing") {
		t.Errorf("got %v", err)
	}
}
