//go:build !linux

package sys

// A Namespace stands in for the Linux type of the same name. Other systems have no mount namespaces,
// so every thread has the zero ID.
type Namespace struct{ ID NamespaceID }

// CurrentNamespace returns an empty Namespace, and never fails.
func CurrentNamespace() (*Namespace, error) { return &Namespace{}, nil }

// Go calls f(nil) on a new goroutine.
func (*Namespace) Go(f func(error)) { go f(nil) }

// Close does nothing.
func (*Namespace) Close() {}

// HasProc returns false, because only Linux's /proc is supported.
func (*Namespace) HasProc() bool { return false }

// StatxRootIdentity returns false, because statx exists only on Linux.
func StatxRootIdentity() (Identity, bool) { return Identity{}, false }
