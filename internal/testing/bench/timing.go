//go:build linux

package main

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"

	"github.com/teardown/teardown/internal/testing/host"
)

func describeMachine() {
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	cpus, _ := os.ReadFile("/proc/cpuinfo")
	_, model, _ := strings.Cut(string(cpus), "model name\t: ")
	model, _, _ = strings.Cut(model, "\n")
	disk, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter(host.ScratchDir))
	check(err)
	fmt.Printf("%d cores of %s, Linux %s, %s, %s; medians of %d runs\n",
		runtime.NumCPU(), model, strings.TrimSpace(string(release)), disk[0].FSType, runtime.Version(), *runs)
}

func timeOnce(c contender, build fixture, done func() bool) time.Duration {
	prepare(build)
	runtime.GC()
	start := time.Now()
	err := c.work(root)
	took := time.Since(start)
	if err != nil || !done() {
		panic(fmt.Sprintf("%s did not do the work: %v", c.name, err))
	}
	return took
}

// medians takes turns, so that a slow minute of the machine hits every entry alike.
func medians(entries int, timeEntry func(i int) time.Duration) []time.Duration {
	times := make([][]time.Duration, entries)
	for run := range *runs {
		for turn := range entries {
			i := (run + turn) % entries
			times[i] = append(times[i], timeEntry(i))
		}
	}
	result := make([]time.Duration, entries)
	for i := range result {
		slices.Sort(times[i])
		result[i] = times[i][len(times[i])/2]
	}
	return result
}

func compare(contenders []contender, build fixture, done func() bool) {
	compareEach(contenders[:1], contenders[1:], build, done)
}

func compareEach(ours, peers []contender, build fixture, done func() bool) {
	all := slices.Concat(ours, peers)
	times := medians(len(all), func(i int) time.Duration { return timeOnce(all[i], build, done) })
	for i, c := range all {
		show(c.name, times[i])
	}
	for i, c := range ours {
		fmt.Printf("  %s: %.2fx the fastest peer\n", c.name, float64(slices.Min(times[len(ours):]))/float64(times[i]))
	}
}

func scale(c contender, small, large fixture, done func() bool) {
	times := medians(2, func(i int) time.Duration { return timeOnce(c, []fixture{small, large}[i], done) })
	show("small", times[0])
	show("large", times[1])
	fmt.Printf("  %.1f times the time\n", float64(times[1])/float64(times[0]))
}

func show(name string, took time.Duration) {
	fmt.Printf("  %-16s %10.2f ms\n", name, float64(took)/float64(time.Millisecond))
}

// busy runs once, since its time is all waiting. moby is left out: it detaches.
func busy() {
	const mounts = 50
	prepare(each(mounts, tmpfs))
	for i := range mounts {
		held, err := os.Open(fmt.Sprint(root, "/", i))
		check(err)
		defer held.Close()
	}
	for _, c := range []contender{unmounters[0], unmounters[2]} {
		start := time.Now()
		if c.work(root) == nil {
			panic(c.name + " claims to have unmounted busy mounts")
		}
		show(c.name, time.Since(start))
	}
}
