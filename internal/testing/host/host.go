// Package host runs the current program again on a throwaway host: new mount,
// PID and network namespaces (and a user namespace when not root), pivoted onto
// a tmpfs, with / shared as systemd leaves it but cut off from the machine.
//
// The machine's programs are visible read-only. Nothing else of it is.
package host

import "errors"

// ScratchDir is where Config.Scratch appears on the host.
const ScratchDir = "/scratch"

// ErrUnavailable means that this machine does not allow a throwaway host.
var ErrUnavailable = errors.New("cannot make a throwaway host")

// Config names what the host sees of the machine besides its programs.
type Config struct {
	// Scratch is a directory made for the purpose. It is bound writable at ScratchDir.
	Scratch string
	// ReadOnly lists files and directories to bind read-only at their own paths.
	ReadOnly []string
}
