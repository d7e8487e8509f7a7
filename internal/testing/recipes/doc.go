// Package recipes runs the Go code of the README and the docs, on the kernel and on the fake. Its files
// recipes*_test.go are a copy of that code, and a test tagged docs keeps them one.
package recipes
