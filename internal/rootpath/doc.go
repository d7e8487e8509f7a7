// Package rootpath resolves the paths that a caller gives to the library. It turns the path to unmount
// or delete into a Root, which is the directory that the path led to, and can later check that the path
// still leads there. It turns the paths to keep into a KeepSet, which lists the entries that must stay.
//
// The package makes system calls, but none that changes a file or a mount. It calls the project
// packages sys, kernel, mounttree, worker and fault.
//
// Read walk_linux.go first. It has the walker, which looks up a path one element at a time.
// resolve_linux.go builds a Root from the result of a walk, and identity_linux.go recognises that Root
// later. keep_linux.go uses the same walker to record every entry that a kept path leads through.
package rootpath
