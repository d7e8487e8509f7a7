// Package recipes runs the Go code of the README and the docs on the kernel. Its file
// recipes_linux_test.go is a copy of that code, and a test tagged docs keeps it one.
package recipes
