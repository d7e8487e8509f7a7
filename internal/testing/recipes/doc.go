// Package recipes runs the Go code of the README and the docs on the kernel and on the fake. Its file
// recipes_test.go is a copy of that code, and a test tagged docs keeps it one.
package recipes
