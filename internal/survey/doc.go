// Package survey finds out who uses a mount, a block device, or the files that are about to be
// deleted, in any mount namespace that /proc shows. It only reads: source_test.go checks that. It may
// call mounttree, worker, fault, and the functions of sys and kernel that change nothing.
//
// A survey has two stages. It first reads one mount table for each namespace, and a query picks the
// mounts that matter to it. Only then does it look at processes, for the users of the picked mounts.
// Calls that wait at the same time share the next survey, and none uses one that began before it asked.
//
// A look that fails never counts as "unused". The survey either fails, or reports the process that it
// could not inspect. Only a process that has ended, or that /proc hides, is passed over.
//
// There are four queries:
//
//	removal_linux.go     ForRemoval: what a deletion would harm. Read rule_linux.go first.
//	busy_linux.go        FindHolders: what keeps a mount busy
//	inuse_linux.go       FindUsers: what still uses the roots, with reach_linux.go and doubts_linux.go
//	device_linux.go      FindClaims and HasLoopOn: what uses a block device
//
// They are built from these parts:
//
//	survey_linux.go      the state of a survey, and its use of other threads
//	views_linux.go       the first stage: the threads, grouped by the mount table that they see
//	tables_linux.go      the first stage: those tables
//	users_linux.go       the second stage: the users of the picked mounts
//	references_linux.go  each way in which a process holds a file
//	owner.go             the pod, container or service of a process
//	kernel_linux.go      each way in which the kernel holds one
//	roots_linux.go       recognizes the files of a root under any path
//	backing_linux.go     in which of those files each mount stores its data
//	confirm_linux.go     checks such a file on disk
//	layers_linux.go      which directories are an overlay's layers, with options.go and ask_linux.go
//	loops_linux.go       which file or device is behind a loop device
//	stack_linux.go       which devices are built on a block device
//	services_linux.go    skips the part of a long table that cannot matter
//	lookup_linux.go      follows a path that somebody else once gave to the kernel
//	reader_linux.go      reads /proc and /sys, and sorts their errors
package survey
