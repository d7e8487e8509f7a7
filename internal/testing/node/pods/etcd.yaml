# Keeps writing to etcd's directory, so that it refills if it is emptied too early.
apiVersion: v1
kind: Pod
metadata: {name: etcd, namespace: kube-system, uid: aaaaaaaa-0000-4000-8000-000000000004}
spec:
  hostNetwork: true
  containers:
    - name: etcd
      image: localhost/busybox:test
      imagePullPolicy: Never
      command: [sh, -c, 'while :; do echo entry >>/var/lib/etcd/wal; : >/started/etcd; sleep 1; done']
      volumeMounts:
        - {name: etcd-data, mountPath: /var/lib/etcd}
        - {name: started, mountPath: /started}
  volumes:
    - name: etcd-data
      hostPath:
        path: /var/lib/etcd
        type: DirectoryOrCreate
    - name: started
      hostPath:
        path: /run/started
