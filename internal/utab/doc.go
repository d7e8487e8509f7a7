// Package utab removes the lines of unmounted mounts from /run/mount/utab, as the umount program does.
//
// The mount program records options that the kernel does not know, such as _netdev, in that file, with
// one line for each such mount:
//
//	SRC=/dev/sdb TARGET=/var/lib/kubelet/a\040b ROOT=/ OPTS=_netdev
//
// The package calls sys, worker and mounttree. The file is written by sys.RewriteUtab.
package utab
