// Package namespace runs a function in another mount namespace, as "nsenter --mount" does for a
// program. It implements mount.InNamespace.
//
// It uses the packages fault, rootpath, sys and worker. It opens the namespace file and calls setns
// on a thread of its own, and it neither unmounts nor deletes anything. The code is in run_linux.go.
package namespace
