package main

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// follow returns the symlinks that a lookup of p passes, and where it ends. Unlike
// filepath.EvalSymlinks it never stats a mount, and accepts a missing path.
func follow(p string) []string {
	const maxLinks = 40
	var links []string
	end := "/"
	for pending := strings.Split(p, "/"); len(pending) > 0; {
		next := path.Join(end, pending[0])
		pending = pending[1:]
		target, err := os.Readlink(next)
		if err != nil || len(links) == maxLinks {
			end = next
			continue
		}
		if links, pending = append(links, next), append(strings.Split(target, "/"), pending...); path.IsAbs(target) {
			end = "/"
		}
	}
	return append(links, end)
}

func last(route []string) string { return route[len(route)-1] }

func within(p, dir string) bool {
	rest, found := strings.CutPrefix(p, dir)
	return found && (rest == "" || rest[0] == '/' || dir == "/")
}

func withinAny(p string, dirs []string) bool {
	return slices.ContainsFunc(dirs, func(dir string) bool { return within(p, dir) })
}

func isMissing(p string) bool {
	_, err := os.Readlink(p) // which, unlike Lstat, asks no mount at p
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

func isDirectory(p string) bool {
	info, err := os.Lstat(p)
	return err == nil && info.IsDir()
}

// contents returns the paths in dir, other than the lost+found that an empty disk has.
func contents(dir string) (paths []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.Name() != "lost+found" {
			paths = append(paths, path.Join(dir, entry.Name()))
		}
	}
	return paths
}

// These are for files that need not exist, and treat failure as empty.

func glob(pattern string) []string {
	paths, _ := filepath.Glob(pattern)
	return paths
}

func read(file string) string {
	content, _ := os.ReadFile(file)
	return string(content)
}

func readlink(link string) string {
	target, _ := os.Readlink(link)
	return target
}
