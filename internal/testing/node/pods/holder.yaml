# Holds a file of the driver's volume open. Its mount is a propagated copy of the
# host's, so the host's cannot be unmounted while it runs.
apiVersion: v1
kind: Pod
metadata: {name: holder, uid: aaaaaaaa-0000-4000-8000-000000000003}
spec:
  hostNetwork: true
  containers:
    - name: holder
      image: localhost/busybox:test
      imagePullPolicy: Never
      command: [sh, -ec, 'until test -e /started/driver; do sleep 1; done; exec 3</plugin/volume/rows; touch /started/holder; exec sleep 1d']
      volumeMounts:
        - {name: plugin, mountPath: /plugin, mountPropagation: HostToContainer}
        - {name: started, mountPath: /started}
  volumes:
    - {name: plugin, hostPath: {path: /var/lib/kubelet/plugins/driver, type: DirectoryOrCreate}}
    - {name: started, hostPath: {path: /run/started}}
