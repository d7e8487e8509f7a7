//go:build !linux

package kubemount

import "github.com/teardown/teardown/internal/worker"

func updateUtab(*worker.Pool, string) {}
