//go:build !linux

package utab

import "github.com/teardown/teardown/internal/worker"

// Forget does nothing, because only Linux has the file.
func Forget(*worker.Task, func(string) bool) {}
