package survey

// This file parses an overlay's options.

import (
	"slices"
	"strings"

	"github.com/teardown/teardown/internal/mounttree"
)

// A layer is a path in an overlay's options.
type layer struct {
	option string // "upperdir", "lowerdir", "workdir" or "datadir"
	path   string
}

// LayerPaths returns the paths of the layers that parseLayers finds.
func LayerPaths(options string) (paths []string) {
	for _, l := range parseLayers(options) {
		paths = append(paths, l.path)
	}
	return paths
}

// parseLayers returns the layers in an overlay's option string from the mount table, top layer first.
func parseLayers(options string) (layers []layer) {
	for option := range strings.SplitSeq(options, ",") {
		key, value, _ := strings.Cut(option, "=")
		value = mounttree.Unescape(value)
		switch key {
		case "lowerdir+", "datadir+":
			layers = append(layers, layer{strings.TrimSuffix(key, "+"), value})
		case "lowerdir":
			for path := range strings.SplitSeq(unquoteList.Replace(value), "\x00") {
				if path == "" { // The layers after a double colon hold only data.
					key = "datadir"
				} else {
					layers = append(layers, layer{key, path})
				}
			}
		case "upperdir":
			layers = slices.Insert(layers, 0, layer{key, unquotePath.Replace(value)})
		case "workdir":
			layers = append(layers, layer{key, unquotePath.Replace(value)})
		}
	}
	return layers
}

// In the overlay options lowerdir, upperdir and workdir, a backslash quotes a colon, a comma or
// another backslash. The options lowerdir+ and datadir+ have no such quoting.
var (
	// unquotePath removes the quoting backslashes from a single path.
	unquotePath = strings.NewReplacer(`\\`, `\`, `\`, "")
	// unquoteList removes the quoting backslashes from a colon-separated list of paths. It replaces
	// each separating colon with a NUL byte, which no path can contain, for the caller to split at.
	unquoteList = strings.NewReplacer(`\\`, `\`, `\:`, ":", `\`, "", ":", "\x00")
)
