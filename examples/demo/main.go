// Demo tears down a kubelet-like tree of real mounts on a throwaway host, and
// checks each promise as it goes. It touches nothing on the machine itself.
//
// Where namespaces are not to be had it runs on the in-memory mounter, and says so.
package main

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/teardown/teardown/internal/testing/host"
)

func main() {
	if len(os.Args) > 1 {
		fmt.Fprintln(os.Stderr, "demo takes no arguments")
		os.Exit(2)
	}
	code, err := host.Run(host.Config{}, func() error { return onKernel(os.Stdout) })
	if errors.Is(err, host.ErrUnavailable) {
		fmt.Printf("%v.\nRunning on the in-memory mounter instead: these mounts are not real.\n\n", err)
		err = onFake(os.Stdout)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "FAILED:", err)
		code = 1
	}
	os.Exit(code)
}

// A node is the machine that the story plays on.
type node struct {
	out  io.Writer
	root string // stands for /var/lib/kubelet
	disk string // holds the persistent volume
	mounter
}
