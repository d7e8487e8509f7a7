module github.com/teardown/teardown

go 1.24.0

require (
	github.com/hanwen/go-fuse/v2 v2.4.0
	github.com/moby/sys/mountinfo v0.6.2
	go.uber.org/multierr v1.10.0
	go.yaml.in/yaml/v3 v3.0.2
	golang.org/x/sys v0.20.0
	k8s.io/mount-utils v0.27.16
)

require (
	github.com/go-logr/logr v1.2.3 // indirect
	github.com/kr/text v0.2.0 // indirect
	github.com/rogpeppe/go-internal v1.9.0 // indirect
	k8s.io/klog/v2 v2.90.1 // indirect
	k8s.io/utils v0.0.0-20230209194617-a36077c30491 // indirect
)
