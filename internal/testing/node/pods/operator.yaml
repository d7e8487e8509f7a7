# Runs the documented command for a pod, and stays, as a DaemonSet's pod would.
apiVersion: v1
kind: Pod
metadata: {name: operator, uid: aaaaaaaa-0000-4000-8000-000000000005}
spec:
  hostNetwork: true
  hostPID: true
  containers:
    - name: operator
      image: localhost/busybox:test
      imagePullPolicy: Never
      securityContext: {privileged: true}
      workingDir: /operator
      command:
        - sh
        - -c
        - |
          touch ready
          until test -e go; do sleep 1; done
          sh -e script || touch failed
          exec sleep 1d
      volumeMounts:
        - {name: operator, mountPath: /operator}
  volumes:
    - {name: operator, hostPath: {path: /run/operator}}
