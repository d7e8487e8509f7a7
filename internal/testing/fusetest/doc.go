// Package fusetest runs a real FUSE server that a test can stall and kill. Off
// Linux it is empty.
package fusetest
