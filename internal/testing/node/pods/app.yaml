# emptyDirs on disk and in memory, a volume on the second disk, and subPaths of them.
apiVersion: v1
kind: Pod
metadata: {name: app, uid: aaaaaaaa-0000-4000-8000-000000000001}
spec:
  hostNetwork: true
  containers:
    - name: app
      image: localhost/busybox:test
      imagePullPolicy: Never
      command: [sh, -ec, 'echo x >/disk/file; echo x >/memory/file; test -s /data/rows; touch /started/app; exec sleep 1d']
      volumeMounts:
        - {name: disk, mountPath: /disk}
        - {name: disk, mountPath: /logs, subPath: logs}
        - {name: memory, mountPath: /memory}
        - {name: memory, mountPath: /cache, subPath: cache}
        - {name: data, mountPath: /data, subPath: app}
        - {name: data, mountPath: /settings, subPath: settings}
        - {name: started, mountPath: /started}
  volumes:
    - {name: disk, emptyDir: {}}
    - {name: memory, emptyDir: {medium: Memory}}
    - {name: data, hostPath: {path: /mnt/data}}
    - {name: started, hostPath: {path: /run/started}}
