package cleanup

import (
	"context"

	"github.com/teardown/teardown/mount"
)

// Users returns what still uses the files and mounts that [TeardownAll] would take away with the same
// targets and options. It changes nothing, and reads only /proc and /sys. TeardownAll itself deletes the
// open files of a running etcd, as rm does, so a reset tool calls Users first, or from a [Guard].
//
// Each user is listed once, with one of the paths that it uses in its Path field. In any mount namespace,
// and through whichever path, a process is a user if it has:
//
//   - an open or mapped file, bound socket, program, or working or root directory in a root, or on a
//     mount in a root;
//   - in its namespace, a bind of such a file or directory, as even an idle container has. How is then
//     [mount.HowMount], and Device is the mount point there;
//   - a mount in a root that only its namespace has, if that namespace is a slave of the caller's or the
//     process is named kubelet. How is then HowMount, and Device equals Path.
//
// Loop devices, swap files and NFS exports are users too, except for a loop device that goes with a mount
// in a root. A process is no user just because it is the caller's, or:
//
//   - it has its working directory in a root that is only emptied, or uses a kept path;
//   - its namespace inherited the caller's mounts, even ones that have since been unmounted;
//   - its namespace has "/" or a whole disk mounted, or is that of the caller's own container.
//
// If Users could not inspect everything, it returns an error together with the users that it found. That
// is so without CAP_SYS_PTRACE, if a process is stuck on a hung mount, and in a pod without hostPID that
// has its /etc/hosts from a root. The error's Holders name such processes, as far as they can be seen.
// Otherwise Users takes the caller's PID namespace for the whole node, as it is in kind. It misses a
// process whose only tie is a mount that the caller no longer has.
//
// With the fake of package mounttest, the users are those given to its Hold, for one of its mount points,
// and to its HoldElsewhere, for any file or directory that exists.
func Users(ctx context.Context, targets []Target, opts ...Option) ([]mount.Holder, error) {
	request, all := newRequestForAll(mount.OpFindUsers, targets, opts)
	found, err := request.Users(ctx, all...)
	var users []mount.Holder
	for _, user := range found {
		users = append(users, mount.Holder(user))
	}
	return users, err
}
