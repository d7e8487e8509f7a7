package main

import (
	"strings"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

func TestMain(m *testing.M) { h.Main(m) }

func TestLifeCycleOnTheKernel(t *testing.T) {
	h.Run(t, func(t *testing.T) {
		var out strings.Builder
		h.Must(t, lifeCycle(&out))
		for _, want := range []string{"[crashed-1 crashed-2]", "still running", "no bundle is left"} {
			if !strings.Contains(out.String(), want) {
				t.Errorf("no %q in:\n%s", want, &out)
			}
		}
	})
}
