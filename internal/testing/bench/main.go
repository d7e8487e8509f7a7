//go:build linux

// Bench measures the library against the loops it replaces, on a throwaway host
// with / shared and the files on the disk that holds $TMPDIR.
//
//	go run -C internal/testing/bench . [-runs N] [-only REGEXP]
package main

import (
	"flag"
	"fmt"
	"math"
	"os"
	"regexp"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/host"
)

var (
	runs = flag.Int("runs", 7, "timed runs of each contender")
	only = flag.String("only", "", "measure only the rows whose names match this")
)

func main() {
	flag.Parse()
	if flag.Arg(0) == unmountCommand {
		check(unmountTree(flag.Arg(1)))
		return
	}
	if host.Enter() {
		measure()
		return
	}
	os.Exit(launch())
}

func launch() int {
	scratch, err := os.MkdirTemp("", "teardown-bench")
	check(err)
	defer os.RemoveAll(scratch)
	code, err := host.Run(host.Config{Scratch: scratch}, nil)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return code
}

func measure() {
	wanted := regexp.MustCompile(*only)
	// The processes of a fixture must not inherit files of the machine, which no table on this host lists.
	check(unix.CloseRange(3, math.MaxInt32, unix.CLOSE_RANGE_CLOEXEC))
	describeMachine()
	for _, row := range rows() {
		if wanted.MatchString(row.name) {
			fmt.Printf("\n%s\n", row.name)
			row.run()
		}
	}
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
