//go:build !linux

package main

import (
	"os"
	"os/exec"
)

// Off Linux the plan fails as unsupported, before these would matter.

func terminalWidth(*os.File) int { return 0 }

func ownGroup(cmd *exec.Cmd) (kill func()) { return func() { _ = cmd.Process.Kill() } }

func thisThread() string { return "" }

func identify(string) fileID { return fileID{} }
