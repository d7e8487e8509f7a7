// Package rootpath resolves the paths that a caller gives to the library. It turns the path to unmount
// or delete into a Root, which is the directory that the path led to, and can later check that the path
// still leads there. It turns the paths to keep into Marks on the entries that must stay.
//
// The package makes system calls, but none that changes a file or a mount. It calls the project
// packages sys, kernel, mounttree, worker and fault.
//
// Read walk_linux.go first. It has the walker, which looks up a path one element at a time.
//
//	resolve_linux.go      builds a Root from the end of a walk
//	identity_linux.go     recognises that Root later
//	fingerprint_linux.go  what is compared to recognise a file
//	marks.go              the table of what must stay
//	trace_linux.go        turns the steps of a walk into marks
//	reported_linux.go     checks the paths that the kernel reports for open files
package rootpath
