// Package hosttest runs tests on the real kernel, each on a throwaway host of
// its own, and builds their layouts. Off Linux it has only the checks of errors and events.
package hosttest
