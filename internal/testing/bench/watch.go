//go:build linux

package main

import (
	"fmt"
	"os"
	"runtime/debug"
	"strings"
	"time"
)

// watch runs work once and prints what the whole process used at its peak.
// Descriptors are sampled every millisecond; Go keeps the threads it has started.
func watch(build fixture, work func(string) error, done func() bool) {
	var descriptors, threads, kilobytes int
	idleThreads := 0
	took := timeOnce(contender{"the library", func(root string) error {
		resetPeakMemory()
		idleThreads = status("Threads")
		result := make(chan error)
		go func() { result <- work(root) }()
		for tick := time.Tick(time.Millisecond); ; {
			select {
			case err := <-result:
				kilobytes, threads = status("VmHWM"), status("Threads")
				return err
			case <-tick:
				open, _ := os.ReadDir("/proc/self/fd")
				descriptors = max(descriptors, len(open))
			}
		}
	}}, build, done)
	show("time", took)
	fmt.Printf("  peak: %d MB resident, %d descriptors, %d threads (%d before)\n", kilobytes>>10, descriptors, threads, idleThreads)
}

// resetPeakMemory makes VmHWM start again from what the process needs now.
func resetPeakMemory() {
	debug.FreeOSMemory()
	check(os.WriteFile("/proc/self/clear_refs", []byte("5"), 0))
}

func status(field string) (value int) {
	text, err := os.ReadFile("/proc/self/status")
	check(err)
	_, rest, _ := strings.Cut(string(text), "\n"+field+":")
	_, err = fmt.Sscan(rest, &value)
	check(err)
	return value
}
