// Package driver tests the library where a CSI driver calls it: in a container that has the
// kubelet's directory bound in as shared, and is restarted now and then. The throwaway
// host plays the node, and judges every result from its own mount table.
package driver
