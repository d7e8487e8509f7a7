//go:build !linux

package sys

// A Namespace is the same for all threads off Linux.
type Namespace struct{ ID NamespaceID }

// CurrentNamespace returns the only view there is.
func CurrentNamespace() (*Namespace, error) { return &Namespace{}, nil }

// Go calls f on a new goroutine.
func (*Namespace) Go(f func(error)) { go f(nil) }

// Close does nothing.
func (*Namespace) Close() {}

// HasProc is false.
func (*Namespace) HasProc() bool { return false }

// StatxRootIdentity is not known.
func StatxRootIdentity() (Identity, bool) { return Identity{}, false }
