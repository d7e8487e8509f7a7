// Package engine runs the steps of a teardown. It decides what may be unmounted or deleted, and makes no
// system calls itself: the destructive work is done by packages unmount and remove. It also calls
// rootpath, mounttree, survey, diagnose, worker and fault.
//
// The comments use these words:
//
//   - A root is the directory that a caller's path led to.
//   - A listing is one fresh answer to "what is mounted?", from the mount table or from a walk of a
//     small root.
//   - A mark says that an entry has to stay. See rootpath.Marks.
//
// Read call.go first: its function tearDown lists the steps in order, and names the file of each.
//
//	request.go     what can be asked for
//	targets.go     resolves the roots, and relates them to each other
//	keep.go        marks what has to stay
//	guard.go       asks the caller whether to go on
//	unmount.go     hands the roots to the unmount loop, and lists what remains
//	verify.go      the checks before a deletion
//	survey.go      asks who else uses the roots, and spares the mounts on their entries
//	dependents.go  spares the files in which a mount stores its data
//	fake.go        asks a fake mounter the same
//	remove.go      the steps that delete
//	preview.go     the same steps as a dry run
//	users.go       what still uses the roots
//	failures.go    the error of a step
package engine
