package main

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"
)

// writeLimit is how long one write may take once the run is out of time or interrupted.
const writeLimit = time.Second

var errUnread = errors.New("it is blocked, as when nobody reads a pipe")

// An output is a standard stream that cannot hold up the end of the run.
// After its first failure it drops everything.
type output struct {
	file *os.File
	end  context.Context

	mu  sync.Mutex
	err error
}

func (o *output) write(text string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.err != nil {
		return
	}
	done := make(chan error, 1)
	go func() {
		_, err := o.file.WriteString(text)
		done <- err
	}()
	select {
	case o.err = <-done:
		return
	case <-o.end.Done():
	}
	select {
	case o.err = <-done:
	case <-time.After(writeLimit):
		o.err = errUnread
	}
}

// close gives the reader its end of file even if a thread that is stuck in the
// kernel keeps the process from ending. It returns the first failure.
func (o *output) close() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.err == nil {
		o.err = o.file.Close()
	}
	return o.err
}
