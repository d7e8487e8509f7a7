// Package adversary holds only tests. They stop a call of the library before each of its
// system calls in turn, let an adversary act once, and judge the outcome by the true
// history. The library has no hook for that: it runs in a process of its own, under ptrace.
package adversary
