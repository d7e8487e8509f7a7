all:
  vars:
    ansible_become: true
    nodereset_args:
      - --profile=k0s
      - --timeout=10m
      - --retry-busy=30s
      # k0s stop leaves the containers and their shims running.
      - --try-before-unmount=k0s stop
      - --try-before-unmount=find /sys/fs/cgroup/kubepods* /sys/fs/cgroup/pids/kubepods* -name cgroup.procs -exec cat {} + 2>/dev/null | xargs -r kill -KILL
      - --try-before-unmount=pkill -KILL -f ^/var/lib/k0s/bin/containerd-shim
      - --before-unmount=losetup --raw -O NAME,BACK-FILE | sed -n "s| $(realpath -m /var/lib/k0s/kubelet)/plugins/.*/volumeDevices/.*||p" | xargs -r losetup -d
controllers:
  hosts:
    controller-1.example: {reset: true}
workers:
  hosts:
    worker-1.example: {reset: true}
    worker-2.example: # not marked, so never contacted
