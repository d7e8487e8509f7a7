package mounttree

import (
	"iter"
	"path"
	"regexp"
	"strconv"
	"strings"
)

// Within reports whether path is dir or lies below it. Both must be clean.
func Within(path, dir string) bool {
	rest, ok := strings.CutPrefix(path, dir)
	return ok && (rest == "" || rest[0] == '/' || dir == "/")
}

// Overlap reports whether one of two clean paths is within the other.
func Overlap(a, b string) bool { return Within(a, b) || Within(b, a) }

// Rebase moves path, which lies within from, to the same place within to.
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

// Upward yields a clean path and then each directory above it.
func Upward(path string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for yield(path) && len(path) > 1 && path[0] == '/' { // a namespace file's root is "net:[1]"
			path, _ = Split(path)
		}
	}
}

// Nearest returns the value for the innermost of the directories that path is within, or zero.
func Nearest[Value comparable](byDir map[string]Value, path string) (none Value) {
	for dir := range Upward(path) {
		if value := byDir[dir]; value != none {
			return value
		}
	}
	return none
}

var escape = regexp.MustCompile(`\\[01][0-7][0-7]`)

// Unescape decodes the \040 and the like with which the kernel writes a field.
func Unescape(field string) string {
	if !strings.Contains(field, `\`) {
		return field
	}
	return escape.ReplaceAllStringFunc(field, func(octal string) string {
		code, _ := strconv.ParseUint(octal[1:], 8, 7)
		return string(rune(code))
	})
}

// IsClean reports whether a path is as the mount table has them: absolute and clean.
func IsClean(p string) bool { return path.IsAbs(p) && path.Clean(p) == p }
