package main

import (
	"os"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

// If an unmount blocked on the main thread, a later run would take the process for a live one with
// no open files, and would call the node clean.
func TestNoWorkRunsOnTheMainThread(t *testing.T) {
	var workers sync.WaitGroup
	var once sync.Once
	for range 200 {
		workers.Add(1)
		go func() {
			defer workers.Done()
			if unix.Gettid() == os.Getpid() {
				once.Do(func() { t.Error("a goroutine ran on the main thread") })
			}
			// A blocking system call makes the runtime use every thread that it has.
			_ = unix.Nanosleep(&unix.Timespec{Nsec: 1e6}, nil)
		}()
	}
	workers.Wait()
}
