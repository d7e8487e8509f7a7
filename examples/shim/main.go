// Shim walks through the life of container bundles as a containerd shim has it:
// create, run, delete, and a sweep after a crash. It runs on a throwaway host.
//
// The part to copy is store.go, with its unit tests in store_linux_test.go.
package main

import (
	"fmt"
	"os"

	"github.com/teardown/teardown/internal/testing/host"
)

func main() {
	code, err := host.Run(host.Config{}, func() error { return lifeCycle(os.Stdout) })
	if err != nil {
		fmt.Fprintln(os.Stderr, "shim:", err)
		code = 1
	}
	os.Exit(code)
}
