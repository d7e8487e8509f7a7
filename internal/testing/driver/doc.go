// Package driver tests the library where a CSI driver calls it: in a container that is built as
// runc builds one, has the kubelet's directory bound in as shared, and is restarted now and then.
// The throwaway host plays the node, and judges every result from its own mount table.
//
// Each seeded life of a volume has one to three pods, with second publishes, new staging mounts,
// mounts inside a target, open files and restarts. It is run with both kubemount functions, with
// RemoveMountPoint, and with mount-utils as the control, which fails where another path loses its
// mount. TEARDOWN_LAYOUTS sets the number of lives.
package driver
