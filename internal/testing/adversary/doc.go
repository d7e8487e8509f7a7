// Package adversary holds only tests. They stop a call of the library before each of its
// system calls in turn, let an adversary act once, and judge the outcome by the true
// history. The library has no hook for that: it runs in a process of its own, under ptrace
// (amd64 only).
//
// The tests cover 30 calls on small layouts, 21 acts, and three kinds of kernel: this one, this
// one under a seccomp filter, and one without openat2, statx and file handles. The acts unmount,
// replace, overmount and mount volumes, swap and move directories, run the library on the same
// tree, cancel the context, or fail the system call.
//
// Each run checks that no foreign data is lost, that a nil error is true, that an error names its
// cause, and that no descriptor or goroutine leaks. A loss passes only inside one of the races
// that docs/guarantees.md lists. Up to 3 in 100 interleavings lose something in that way.
//
// go test tries a seeded sample of about 5,000 interleavings, and each emulated guest about 50.
// All of them are over 200,000, and take hours on two cores:
//
//	TEARDOWN_INTERLEAVINGS=all go test -v -timeout 0 ./internal/testing/adversary
package adversary
