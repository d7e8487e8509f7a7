// Package worker runs functions that may block forever, such as an unmount on a dead NFS server, so
// that a call into the library can always return.
//
// A blocked system call cannot be cancelled. So each such function runs as a [Task] on a worker
// goroutine, in the caller's mount namespace and root directory, while the calling goroutine only
// watches. When the caller stops waiting, the task is left behind. A process-wide registry remembers
// the task, so that a later call waits for the same task instead of blocking another thread.
//
// Two rules shape the package:
//
//   - No clock decides what is safe. Timeouts decide only when to stop waiting. An unmount counts as
//     in flight (begun and not returned) until its task ends, however long that takes. And a task
//     counts as blocked only for time during which it was being watched, so a stopped process or a
//     slow event handler is not mistaken for a blocked system call. See [Task.StalledFor].
//   - One call's trouble is its own. A blocked task delays only the tasks that would repeat its work
//     or conflict with it, and calls on other directories go ahead. A blocked path lookup is
//     identified by the mount that it is blocked in, and not by the path alone, so it does not delay
//     work on a new mount at the same path. See [Task.Claim] and [Work].
//
// The package imports sys, mounttree and fault. Its only system calls, made through sys, identify
// and enter the caller's mount namespace. None of them is destructive.
//
// Read pool.go first: Start runs a task, and Wait is the watchdog. task.go shows how a blocked task
// is detected, and registry.go what concurrent calls know about each other's tasks. shared.go lets
// concurrent calls share one read, and steps.go goes on past a read that is stuck.
package worker
