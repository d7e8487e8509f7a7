//go:build !linux

package sys

// A View is the same for all threads off Linux.
type View struct{ ID ViewID }

// Capture returns the only view there is.
func Capture() (*View, error) { return &View{}, nil }

// Go calls f on a new goroutine.
func (*View) Go(f func(error)) { go f(nil) }

// Close does nothing.
func (*View) Close() {}

// HasProc is false.
func (*View) HasProc() bool { return false }

// QuickRoot is not known.
func QuickRoot() (Identity, bool) { return Identity{}, false }
