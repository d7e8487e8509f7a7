package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"
)

// A command is one of the operator's.
type command struct {
	script string
	fatal  bool
}

var (
	errGuard    = refusal("the guard refused")
	errDeclined = errors.New("the question was not answered with yes")
)

func (r *reset) guard(ctx context.Context) error {
	for _, c := range r.guards {
		r.screen.status("asking the guard")
		if err := r.execute(ctx, c); err != nil {
			return fmt.Errorf("%w: %w", errGuard, err)
		}
	}
	return nil
}

func (r *reset) runAll(commands []command) func(context.Context) error {
	return func(ctx context.Context) error {
		for _, c := range commands {
			r.screen.line("running " + quote(c.script))
			r.report.Changed = true
			if err := r.execute(ctx, c); err != nil && (c.fatal || ctx.Err() != nil) {
				return err
			} else if err != nil {
				r.warn(err.Error())
			}
		}
		return nil
	}
}

func (r *reset) execute(ctx context.Context, c command) error {
	limited, cancel := context.WithTimeout(ctx, r.commandTimeout)
	defer cancel()
	output := &lineWriter{screen: r.screen}
	defer output.flush()
	cmd := exec.Command("/bin/sh", "-c", c.script)
	cmd.Stdout, cmd.Stderr = output, output
	cmd.WaitDelay = time.Second // a daemon that it starts may keep the output open
	err := runInGroup(limited, cmd)
	switch {
	case err == nil, errors.Is(err, exec.ErrWaitDelay):
		return nil
	case ctx.Err() != nil:
		return fmt.Errorf("%s: %w", quote(c.script), ctx.Err())
	case limited.Err() != nil:
		return fmt.Errorf("%s was killed after %v (--command-timeout)", quote(c.script), r.commandTimeout)
	}
	return fmt.Errorf("%s failed: %w", quote(c.script), err)
}

func runInGroup(ctx context.Context, cmd *exec.Cmd) error {
	kill := ownGroup(cmd)
	if err := cmd.Start(); err != nil {
		return err
	}
	done := make(chan error, 1)
	go func() { done <- cmd.Wait() }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
	}
	kill()
	select {
	case <-done:
	case <-time.After(2 * time.Second): // stuck in the kernel, perhaps on a dead server
	}
	return ctx.Err()
}

func (r *reset) confirm(ctx context.Context) error {
	if r.yes {
		return nil
	}
	r.screen.status("")
	r.prompt.write("Reset this node? [y/N] ")
	answers := make(chan string, 1)
	go func() {
		answer, _ := bufio.NewReader(os.Stdin).ReadString('\n')
		answers <- answer
	}()
	var answer string
	select {
	case answer = <-answers:
	case <-ctx.Done():
	}
	if !strings.HasSuffix(answer, "\n") {
		r.prompt.write("\n")
	}
	if answer = strings.ToLower(strings.TrimSpace(answer)); answer == "y" || answer == "yes" {
		return nil
	}
	return errDeclined
}
