// Package node holds the tests that run nodereset's documented recipes under a real
// kubelet and containerd, and the script that builds and boots that node in an
// emulated machine. They have the build tag node, and refuse to run anywhere else.
package node
