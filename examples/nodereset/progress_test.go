package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/teardown/teardown/mount"
)

func TestOnlyALongWaitIsMentioned(t *testing.T) {
	file, err := os.Create(filepath.Join(t.TempDir(), "screen"))
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	r := &reset{screen: newScreen(&output{file: file, end: t.Context()}), report: newReport(false), waits: map[string]*time.Timer{}}
	for _, e := range []mount.Event{
		{Kind: mount.InFlight, Mount: mount.Mount{Path: "/healthy"}},
		{Kind: mount.InFlight, Mount: mount.Mount{Path: "/dead"}},
		{Kind: mount.Unmounted, Mount: mount.Mount{Path: "/healthy"}},
	} {
		r.onUnmount(e)
	}
	for _, timer := range r.waits {
		timer.Reset(0)
	}
	for !strings.Contains(read(file.Name()), "/dead") {
		time.Sleep(time.Millisecond)
	}
	if got := read(file.Name()); got != "unmounted /healthy\nstill waiting for /dead\n" {
		t.Errorf("got %q", got)
	}
}
