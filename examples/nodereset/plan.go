package main

import (
	"fmt"
	"slices"
	"strings"
)

// shownPaths is how many of a target's paths to delete are spelled out.
const shownPaths = 8

func (r *reset) describePlan() string {
	var lines []string
	for i, t := range r.report.Targets {
		lines = append(lines, describeTarget(t, r.targets[i])...)
	}
	for _, phase := range []struct {
		what     string
		commands []command
	}{{"Guard", r.guards}, {"Before the unmount", r.beforeUnmount}, {"Before the deletion", r.beforeDelete}} {
		for _, c := range phase.commands {
			lines = append(lines, phase.what+": "+printable(c.script))
		}
	}
	if len(r.beforeUnmount) > 0 { // or else they are a refusal
		for _, u := range r.inUse {
			lines = append(lines, "To end before the unmount: "+strings.TrimSpace(strings.Join(describe("in-use", u).lines(), "\n")))
		}
	}
	return strings.Join(append(lines, ""), "\n")
}

func describeTarget(plan targetReport, t *target) []string {
	title := quote(t.Path)
	if t.real != t.Path {
		title += " (at " + quote(t.real) + ")"
	}
	switch {
	case t.Action == removeIfEmpty:
		return []string{"Remove " + title + " if it is empty by then"}
	case t.Action == removeIfIdle:
		return []string{"Remove " + title + " if no process is in it by then"}
	case !plan.hasWork() && len(t.obstacles) == 0:
		return nil
	case t.Action == empty:
		title = "Empty " + title
	default:
		title = "Remove " + title
	}
	lines := append([]string{title}, describeMounts(plan.Mounts, t.real)...)
	for _, kept := range slices.Sorted(slices.Values(t.plan.Keep)) {
		lines = append(lines, "  keep "+relative(kept, t.real))
	}
	if plan.Entries > 1 || plan.Entries > 0 && string(plan.Delete[0]) != t.real {
		lines = append(lines, describeDeletion(plan, t.real))
	}
	for _, obstacle := range t.obstacles {
		lines = append(lines, "  held up by a mount at "+relative(obstacle, t.real)+", which is deleted too if that goes")
	}
	return lines
}

func describeDeletion(plan targetReport, root string) string {
	var names []string
	for _, p := range plan.Delete[:min(len(plan.Delete), shownPaths)] {
		names = append(names, relative(string(p), root))
	}
	if more := len(plan.Delete) - shownPaths; more > 0 {
		names = append(names, fmt.Sprint("and ", more, " more"))
	}
	return "  delete " + count(plan.Entries, "entry", "entries") + ": " + strings.Join(names, ", ")
}

// describeMounts draws the tree with one line for each mount point, top layer first.
func describeMounts(mounts []mountReport, root string) (lines []string) {
	layers := map[string][]mountReport{}
	var paths []string
	for _, m := range mounts {
		if layers[string(m.Path)] == nil {
			paths = append(paths, string(m.Path))
		}
		layers[string(m.Path)] = append(layers[string(m.Path)], m)
	}
	slices.SortFunc(paths, func(a, b string) int { return slices.Compare(strings.Split(a, "/"), strings.Split(b, "/")) })
	var above []string
	for _, p := range paths {
		for len(above) > 0 && !within(p, above[len(above)-1]) {
			above = above[:len(above)-1]
		}
		lead, parent := "  unmount ", root
		if len(above) > 0 {
			lead, parent = strings.Repeat(" ", len(lead)+2*len(above)), above[len(above)-1]
		}
		lines, above = append(lines, lead+relative(p, parent)+describeLayers(layers[p])), append(above, p)
	}
	return lines
}

func describeLayers(layers []mountReport) string {
	text := " (" + quote(layers[0].FSType)
	if len(layers) > 1 {
		text += fmt.Sprint(", ", len(layers), " layers")
	}
	if slices.ContainsFunc(layers, func(m mountReport) bool { return m.Network }) {
		return text + ") [NETWORK SHARE]"
	}
	return text + ")"
}

func relative(p, root string) string {
	if p == root {
		return quote(p)
	}
	return quote(strings.TrimPrefix(p, root+"/"))
}
