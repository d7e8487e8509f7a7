package mounttree

import (
	"iter"
	"path"
	"regexp"
	"strconv"
	"strings"
)

// Within reports whether path is dir or lies below it. Both paths must be clean.
func Within(path, dir string) bool {
	rest, ok := strings.CutPrefix(path, dir)
	return ok && (rest == "" || rest[0] == '/' || dir == "/")
}

// Overlap reports whether one of two clean paths is at or below the other.
func Overlap(a, b string) bool { return Within(a, b) || Within(b, a) }

// Rebase replaces the leading directory from in path with the directory to. path must be at or below
// from. For example, Rebase("/a/x", "/a", "/b") is "/b/x".
func Rebase(path, from, to string) string {
	rest := strings.TrimPrefix(path[len(from):], "/")
	if rest == "" {
		return to
	}
	return strings.TrimSuffix(to, "/") + "/" + rest
}

// Split divides a clean absolute path into its directory and last element.
func Split(path string) (dir, name string) {
	slash := strings.LastIndexByte(path, '/')
	return path[:max(slash, 1)], path[slash+1:]
}

// CommonDir returns the innermost path that is at or above both of two clean absolute paths.
func CommonDir(a, b string) string {
	for !Within(b, a) {
		a, _ = Split(a)
	}
	return a
}

// Upward yields a clean path and then each directory above it, ending with "/". A string that is not
// an absolute path is yielded alone. An example is "net:[1]", the FSRoot of a bound namespace file.
func Upward(path string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for yield(path) && len(path) > 1 && path[0] == '/' {
			path, _ = Split(path)
		}
	}
}

// Nearest returns the value that byDir has for path, or else for the nearest directory above path.
// It skips zero values, and returns the zero value if it finds no other.
func Nearest[Value comparable](byDir map[string]Value, path string) (none Value) {
	for dir := range Upward(path) {
		if value := byDir[dir]; value != none {
			return value
		}
	}
	return none
}

var octalEscape = regexp.MustCompile(`\\[01][0-7][0-7]`)

// Unescape decodes the octal escapes in a field of mountinfo, such as \040 for a space.
func Unescape(field string) string {
	if !strings.Contains(field, `\`) {
		return field
	}
	return octalEscape.ReplaceAllStringFunc(field, func(octal string) string {
		code, _ := strconv.ParseUint(octal[1:], 8, 7)
		return string(rune(code))
	})
}

// IsClean reports whether p is absolute and clean, as the paths in a mount table are.
func IsClean(p string) bool { return path.IsAbs(p) && path.Clean(p) == p }
