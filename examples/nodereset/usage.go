package main

const usage = `Usage: nodereset [flags]

Unmounts and deletes what a Kubernetes node leaves behind. Nothing is deleted until
every mount is verified to be gone, so a reset that fails can be run again.

What to reset (paths are absolute; these flags can be repeated):
  --profile NAME            kubeadm or k0s
  --empty DIR               empty DIR and keep it, with its own disk or symlink
  --remove PATH             unmount and delete PATH
  --remove-if-empty DIR     delete DIR if nothing is left in it
  --keep PATH               neither unmount nor delete PATH

Your commands (run by sh -c; these flags can be repeated):
  --require CMD             the guard: go on only if CMD succeeds at the start,
                            right before the unmount and right before the deletion
  --before-unmount CMD      such as stopping the kubelet and removing the
                            containers; a failure stops the reset
  --before-delete CMD       the same, between the unmount and the deletion
  --try-before-unmount CMD  the same two, but a failure is only a warning
  --try-before-delete CMD
  --refuse-in-use           refuse if a process still uses a path or its volumes after
                            those, or a mount is stored there; on unless given as =false

Times (such as 90s or 5m):
  --command-timeout D       end each command's process group after D (default 2m)
  --delay D                 wait before changing anything
  --retry-busy D            retry busy mounts for D, and give processes D to end
                            (default 2s)
  --timeout D               stop the whole run after D

For a sick node:
  --detach                  lazily detach mounts that stay busy or cannot be reached
  --force                   force network and FUSE mounts that stay busy or hang
  --unlock                  delete in spite of read-only directories and immutable flags
  --may-detach-mounts       turn on fs.may_detach_mounts first (RHEL 7)
  --mount-namespace PATH    work and run your commands there, as in /proc/1/ns/mnt

Running:
  --dry-run                 show what would go; change nothing and run no command
  --yes                     do not ask
  --json                    print the result as JSON, and all else on standard error

The profiles only unmount and delete. Do the rest with your commands:
  kubeadm reset also stops the kubelet, removes the containers, and takes the node out
    of the etcd cluster.
  k0s reset, after k0s stop, also removes the containers, the service's unit, k0s's
    users and the kube-bridge link. Only k0s etcd leave leaves the etcd cluster.
All three leave packet filter rules, routes, other links, and the logs in /var/log.

Exit status: 0 clean, 1 something remains, 2 usage, 3 refused, as by the guard.
`
