// Package layouts makes seeded random histories of mounts for property tests.
package layouts

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
)

const (
	// Arena is a shared mount that holds every layout.
	Arena = "/w"
	// Root is the directory to tear down.
	Root = Arena + "/k/r"
)

// Outside lists the directories beside Root that hold foreign data.
var Outside = []string{Arena + "/dev", Arena + "/disk"}

// A Step is one change to the mounts.
type Step struct {
	// Verb is tmpfs, bind, rbind, private, shared or slave.
	Verb           string
	Source, Target string
	// FromPeer asks for the step to be made from a peer namespace, as by a container.
	FromPeer bool
}

func (s Step) String() string {
	return strings.Join(strings.Fields(fmt.Sprint(s.Verb, " ", s.Source, " ", s.Target, map[bool]string{true: " (peer)"}[s.FromPeer])), " ")
}

// Count returns how many layouts to try: TEARDOWN_LAYOUTS, or usual.
func Count(usual int) int {
	if n, err := strconv.Atoi(os.Getenv("TEARDOWN_LAYOUTS")); err == nil {
		return n
	}
	return usual
}

// Random returns the history for a seed, shaped like a node's: the first steps
// mostly set up the host, and later ones mostly mount in the root. Paths come from
// a small set, so that stacks, covers and binds of binds are common.
func Random(seed uint64) []Step { return history(seed, []string{"/a", "/b", "/c", "/d"}, 85) }

// Tangled is Random with so few paths, and so many late mounts outside, that covers
// often land on the source of a bind. A teardown has to refuse many of these.
func Tangled(seed uint64) []Step { return history(seed, []string{"/a", "/b"}, 60) }

func history(seed uint64, names []string, laterInside int) []Step {
	g := generator{Rand: rand.New(rand.NewPCG(seed, 1)), names: names}
	steps := make([]Step, 3+g.IntN(10))
	for i := range steps {
		if i < len(steps)/3 {
			steps[i] = g.step(35)
		} else {
			steps[i] = g.step(laterInside)
		}
	}
	return steps
}

type generator struct {
	*rand.Rand
	names, targets []string
}

func (g *generator) step(percentInside int) Step {
	if len(g.targets) > 0 && g.IntN(6) == 0 {
		return Step{Verb: g.pick("private", "shared", "slave"), Target: g.pick(g.targets...)}
	}
	s := Step{Verb: g.pick("tmpfs", "tmpfs", "bind", "rbind"), Target: g.path(percentInside), FromPeer: g.IntN(8) == 0}
	if s.Verb != "tmpfs" {
		if s.Source = g.path(30); g.IntN(12) == 0 {
			s.Source = Arena + "/k" // a second view of the root's own directory
		}
	}
	g.targets = append(g.targets, s.Target)
	return s
}

func (g *generator) path(percentInside int) string {
	path := g.pick(Outside...)
	if g.IntN(100) < percentInside {
		path = Root
	}
	for range []int{0, 1, 1, 1, 2, 2, 2, 3}[g.IntN(8)] {
		path += g.pick(g.names...)
	}
	return path
}

func (g *generator) pick(choices ...string) string { return choices[g.IntN(len(choices))] }
