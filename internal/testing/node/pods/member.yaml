# A real etcd, as kubeadm runs it, with its data outside /var/lib/etcd. The other member is on the host.
apiVersion: v1
kind: Pod
metadata: {name: etcd, namespace: kube-system, uid: aaaaaaaa-0000-4000-8000-000000000006}
spec:
  hostNetwork: true
  containers:
    - name: etcd
      image: localhost/busybox:test
      imagePullPolicy: Never
      command:
        - /usr/local/bin/etcd
        - --name=node
        - --data-dir=/data
        - --listen-client-urls=https://127.0.0.1:2379
        - --advertise-client-urls=https://127.0.0.1:2379
        - --listen-peer-urls=http://127.0.0.1:2380
        - --initial-advertise-peer-urls=http://127.0.0.1:2380
        - --initial-cluster=node=http://127.0.0.1:2380,other=http://127.0.0.1:12380
        - --client-cert-auth
        - --trusted-ca-file=/pki/ca.crt
        - --cert-file=/pki/healthcheck-client.crt
        - --key-file=/pki/healthcheck-client.key
      volumeMounts:
        - {name: etcd-data, mountPath: /data}
        - {name: etcd-certs, mountPath: /pki}
        - {name: programs, mountPath: /usr/local/bin}
  volumes:
    - {name: etcd-certs, hostPath: {path: /etc/kubernetes/pki/etcd}}
    - {name: etcd-data, hostPath: {path: /srv/etcd}}
    - {name: programs, hostPath: {path: /node/etcd}}
