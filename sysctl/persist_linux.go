package sysctl

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// These constants describe the drop-in file that turns the setting on at boot (see sysctl.d(5)). Keep
// the name and the content unchanged, so that files written by earlier releases still match.
const (
	dropInDir     = "etc/sysctl.d"
	dropInName    = "99-teardown-may-detach-mounts.conf"
	dropInContent = "# Allow removing a directory that is a mount point in another mount namespace.\n" +
		"fs.may_detach_mounts = 1\n"
)

// persist writes the drop-in file, creating etc/sysctl.d if necessary. It does nothing if the file
// already has the right content.
func (h host) persist() error {
	if content, _ := h.read(dropInDir + "/" + dropInName); content == dropInContent {
		return nil
	}
	for _, name := range []string{"etc", dropInDir} {
		if err := h.root.Mkdir(name, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	dir, err := h.root.OpenFile(dropInDir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer dir.Close()
	return replaceFile(dir, dropInName, dropInContent)
}

// replaceFile atomically creates or replaces the file name in dir, by writing a temporary file and
// renaming it. If name is a symlink, the symlink itself is replaced. replaceFile uses openat and
// renameat directly, because os.Root cannot rename in Go 1.24.
func replaceFile(dir *os.File, name, content string) error {
	dirFD := int(dir.Fd())
	// The name must not end in .conf, or a half-written file left by a crash would be read at boot.
	temporary := "." + rand.Text() + ".tmp"
	fd, err := unix.Openat(dirFD, temporary, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o644)
	if err != nil {
		return err
	}
	if err = writeAndClose(os.NewFile(uintptr(fd), temporary), content); err == nil {
		err = unix.Renameat(dirFD, temporary, dirFD, name)
	}
	if err != nil {
		_ = unix.Unlinkat(dirFD, temporary, 0)
		return err
	}
	return dir.Sync()
}

// writeAndClose writes content to file, sets mode 0644, flushes the file to disk and closes it.
func writeAndClose(file *os.File, content string) error {
	defer file.Close()
	if _, err := file.WriteString(content); err != nil {
		return err
	}
	if err := file.Chmod(0o644); err != nil { // the umask may have removed bits at creation
		return err
	}
	return file.Sync()
}
