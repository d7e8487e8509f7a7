# A kubelet with no API server, which runs static pods alone.
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
staticPodPath: /etc/kubernetes/manifests
cgroupDriver: systemd
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
enableServer: false
readOnlyPort: 0
makeIPTablesUtilChains: false
resolvConf: ""
runtimeRequestTimeout: 10m
# Measuring disks is slow under emulation.
localStorageCapacityIsolation: false
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
# Nothing is served, and generating a key is slow too.
tlsCertFile: /dev/null
tlsPrivateKeyFile: /dev/null
featureGates: {ReloadKubeletServerCertificateFile: false}
