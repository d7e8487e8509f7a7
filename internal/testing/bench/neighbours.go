//go:build linux

package main

// This file has the other mount namespaces of a node, and the rows that depend on them.

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/internal/testing/host"
)

// sleepIn starts an idle process from a new thread, after enter has moved that thread.
func sleepIn(enter func() error) (stop func()) {
	started := make(chan int)
	go func() {
		runtime.LockOSThread() // and so the thread ends with the goroutine
		if unix.Gettid() == unix.Getpid() {
			defer runtime.UnlockOSThread()
			stop = sleepIn(enter)
			close(started)
			return
		}
		check(enter())
		pid, err := syscall.ForkExec("/bin/sleep", []string{"sleep", "3600"}, &syscall.ProcAttr{Dir: "/"})
		check(err)
		stop = func() {
			check(syscall.Kill(pid, syscall.SIGKILL))
			_, err := syscall.Wait4(pid, nil, 0, nil)
			check(err)
		}
		close(started)
	}()
	<-started
	return stop
}

func sleepers(n int, enter func(i int) error) (stop func()) {
	var stops []func()
	for i := range n {
		stops = append(stops, sleepIn(func() error { return enter(i) }))
	}
	return func() {
		for _, stop := range stops {
			stop()
		}
	}
}

// running starts 200 containers, each in a namespace of its own with /proc, /sys, /dev and a volume.
func running() (stop func()) {
	return sleepers(200, func(i int) error {
		dir := fmt.Sprint("/containers/", i)
		return host.EnterContainer(dir+"/rootfs", "/proc:/proc", "/sys:/sys", mkdir(dir+"/volume")+":/data")
	})
}

// agent starts a container that has a private copy of every mount of the host.
func agent() (stop func()) {
	return sleepIn(func() error { return host.EnterContainer("/agent", "/:/host") })
}

// services starts processes that have a slave copy of the host's namespace, as with PrivateTmp=.
func services(n int) (stop func()) {
	return sleepers(n, func(int) error {
		return errors.Join(unix.Unshare(unix.CLONE_NEWNS), unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""),
			unix.Mount("tmpfs", "/tmp", "tmpfs", 0, ""))
	})
}

// copiedByAgent returns a fixture that starts a new agent after build, and a function that stops the last.
func copiedByAgent(build fixture) (withAgent fixture, stop func()) {
	stopLast := func() {}
	return func(root string) {
		stopLast()
		build(root)
		stopLast = agent()
	}, func() { stopLast() }
}

func atOnce(n int, contenders ...contender) (all []contender) {
	for _, c := range contenders {
		all = append(all, contender{c.name, concurrently(n, c.work)})
	}
	return all
}

// restaged is a volume whose staging path was mounted again after the publish, which stacks a copy of
// the new mount on the target.
func restaged(volume string) {
	published(volume)
	tmpfs(aside + volume)
}

// showCPU prints the median processor time of work, and the process's peak memory in the last run.
func showCPU(name string, build fixture, work func(string) error, done func() bool) {
	used := func() time.Duration {
		var usage unix.Rusage
		check(unix.Getrusage(unix.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	show(name, medians(1, func(int) (cpu time.Duration) {
		timeOnce(contender{"the library", func(root string) error {
			resetPeakMemory()
			before := used()
			defer func() { cpu = used() - before }()
			return work(root)
		}}, build, done)
		return cpu
	})[0])
	fmt.Printf("  of processor time; peak: %d MB resident\n", status("VmHWM")>>10)
}

func unpublishBesideAgent(n int) {
	build, stop := copiedByAgent(each(n, published))
	defer stop()
	unpublish := func(volume string) error { return cleanup.RemoveMountPoint(context.Background(), volume+"/mount") }
	showCPU(fmt.Sprint(n, " calls"), build, concurrently(n, unpublish), targetsAreGone)
}

// lookAtPods times the calls that a reset tool makes before it tears down.
func lookAtPods() {
	defer running()()
	prepare(pods(250))
	defer sleepIn(func() error { return host.EnterContainer("/user", root+":/data") })() // a bind of the whole root is no obstacle
	targets := []cleanup.Target{{Path: root}}
	looks := []contender{
		{"PreviewAll", func(string) error {
			plans, err := cleanup.PreviewAll(context.Background(), targets)
			return expect(err, err == nil && plans[0].Entries > 0)
		}},
		{"Users", func(string) error {
			users, err := cleanup.Users(context.Background(), targets)
			return expect(err, len(users) == 1)
		}},
	}
	for _, c := range append(looks, atOnce(100, looks...)...) {
		show(c.name, medians(1, func(int) time.Duration {
			start := time.Now()
			check(c.work(root))
			return time.Since(start)
		})[0])
	}
	fmt.Println("  alone, and then 100 at once")
}

func expect(err error, isRight bool) error {
	if err == nil && !isRight {
		return errors.New("the answer is wrong")
	}
	return err
}

func neighbourRows() []row {
	return []row{
		{"node: 100 bundles at once, beside 400 overlays and 200 containers", func() {
			defer running()()
			defer containers(400, 10)()
			compareEach(atOnce(100, teardowns[0], teardownWith("ignoring", ignoring)), atOnce(100, teardowns[1:]...), each(100, bundle), isEmpty)
		}},
		{"node: a bundle of which an agent has a copy, beside 200 containers", func() {
			defer running()()
			build, stop := copiedByAgent(bundle)
			defer stop()
			compare(teardowns, build, isGone)
		}},
		{"node: a bundle beside 200 containers", func() {
			defer running()()
			compare(teardowns, bundle, isGone)
		}},
		{"node: a bundle beside 20 services that each have a copy of 2,000 mounts", func() {
			defer crowd(2000)()
			defer services(20)()
			compare(teardowns, bundle, isGone)
		}},
		{"node: memory of 1 and of 100 bundles among 5,000 overlays", func() {
			defer containers(5000, 10)()
			watch(bundle, teardown, isGone)
			watch(each(100, bundle), concurrently(100, teardown), isEmpty)
		}},
		{"node: unpublishes at once beside an agent", func() {
			unpublishBesideAgent(500)
			unpublishBesideAgent(2000)
		}},
		{"node: the plan and the users of 250 pods, beside 200 containers", lookAtPods},
		{"node: stacked volumes", func() {
			showCPU("25 volumes", each(25, restaged), teardown, isGone)
			showCPU("400 volumes", each(400, restaged), teardown, isGone)
		}},
	}
}
