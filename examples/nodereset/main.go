// Nodereset returns a Kubernetes node to a state in which it can be installed
// again, without losing what is mounted on it. Run it with --help.
//
// It is built on the library's public API alone; the steps are its own.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"
)

const (
	exitClean   = 0
	exitRemains = 1
	exitUsage   = 2
	exitRefused = 3
)

// Keep the library's workers off the main thread. After nodereset exits, an unmount may still be
// blocked on a dead disk, and a later run recognises that only if the main thread has ended.
func init() { runtime.LockOSThread() }

func main() {
	s, err := parseFlags(os.Args[1:])
	if errors.Is(err, flag.ErrHelp) {
		fmt.Print(usage)
		return
	}
	if err == nil && !s.yes && !s.dryRun && terminalWidth(os.Stdin) == 0 {
		err = errors.New("there is no terminal to ask on: pass --yes to go ahead, or --dry-run to look")
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "nodereset: %s\nSee nodereset --help.\n", printable(err.Error()))
		os.Exit(exitUsage)
	}
	os.Exit(run(s))
}

func run(s settings) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	context.AfterFunc(ctx, stop) // a second Ctrl-C kills
	if s.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, s.timeout)
		defer cancel()
	}
	stdout, stderr := &output{file: os.Stdout, end: ctx}, &output{file: os.Stderr, end: ctx}
	r := &reset{settings: s, screen: newScreen(stdout), prompt: stderr, report: newReport(s.dryRun), waits: map[string]*time.Timer{}}
	if s.json {
		r.screen = newScreen(stderr)
	}
	r.run(ctx)
	if r.report.unchecked = !s.refuseInUse; s.refuseInUse && !seesAllProcesses() {
		r.report.notes = append(r.report.notes, confinedNote)
	}
	r.report.conclude()
	r.screen.print(r.report.Summary)
	if s.json {
		stdout.write(r.report.json() + "\n")
	}
	code := r.report.exitCode()
	if err := stdout.close(); err != nil {
		if !s.json {
			newScreen(stderr).print(r.report.Summary)
		}
		stderr.write("nodereset: cannot write to standard output: " + err.Error() + "\n")
		code = cmp.Or(code, exitRemains)
	}
	_ = stderr.close() // there is nowhere left to report that
	return code
}
