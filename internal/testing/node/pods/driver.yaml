# Like a storage driver, it makes mounts that propagate to the host: a volume of the
# second disk, a tmpfs with another inside, and a recursive bind of the host's /dev.
apiVersion: v1
kind: Pod
metadata: {name: driver, uid: aaaaaaaa-0000-4000-8000-000000000002}
spec:
  hostNetwork: true
  containers:
    - name: driver
      image: localhost/busybox:test
      imagePullPolicy: Never
      securityContext: {privileged: true}
      command:
        - sh
        - -ec
        - |
          cd /plugin
          mkdir -p volume scratch dev
          mount --bind /data/claim volume
          mount -t tmpfs scratch scratch
          mkdir scratch/inner
          mount -t tmpfs inner scratch/inner
          mount --rbind /host/dev dev
          touch /started/driver
          exec sleep 1d
      volumeMounts:
        - {name: plugin, mountPath: /plugin, mountPropagation: Bidirectional}
        - {name: dev, mountPath: /host/dev, mountPropagation: Bidirectional}
        - {name: data, mountPath: /data}
        - {name: started, mountPath: /started}
  volumes:
    - {name: plugin, hostPath: {path: /var/lib/kubelet/plugins/driver, type: DirectoryOrCreate}}
    - {name: dev, hostPath: {path: /dev}}
    - {name: data, hostPath: {path: /mnt/data}}
    - {name: started, hostPath: {path: /run/started}}
