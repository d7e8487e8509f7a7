// Package teardown is a library for safe "unmount, then delete" on Linux, for node reset tools, CRI
// shims and CSI drivers. This package has no code. Import one of those below.
//
// [github.com/teardown/teardown/cleanup] deletes directories without losing the data that is
// mounted in them. Most programs start here. Teardown and TeardownAll unmount and then delete,
// RemoveMountPoint does that for one mount point, and SafeRemoveAll deletes around the mounts.
// Preview and PreviewAll tell what a teardown would do, and Users lists the processes and devices
// that still use the directories.
//
// [github.com/teardown/teardown/mount] unmounts everything under a directory, answers questions
// about mounts, and never deletes. It also has the error type, and the options for busy and hung
// mounts, that package cleanup uses.
//
// [github.com/teardown/teardown/mount/kubemount] replaces CleanupMountPoint and
// CleanupMountWithForce of k8s.io/mount-utils, and adapts that module's mounters. It is the only
// package that links Kubernetes code.
//
// [github.com/teardown/teardown/mount/mounttest] is a fake mounter, for unit tests that need
// neither root nor Linux.
//
// [github.com/teardown/teardown/sysctl] lets RHEL 7 delete a directory that a container still
// has mounted.
//
// In the repository, README.md has the library's promises, and docs/switching.md has a recipe for
// each kind of program. The limits are in docs/guarantees.md and docs/propagation.md.
package teardown
