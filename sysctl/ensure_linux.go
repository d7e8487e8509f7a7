package sysctl

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// settingPath is relative to "/", or to the directory given to WithRoot.
const settingPath = "proc/sys/fs/may_detach_mounts"

// A rootDir opens and creates files by paths relative to one directory. *os.Root and systemRoot
// implement it.
type rootDir interface {
	Name() string
	OpenFile(name string, flag int, perm fs.FileMode) (*os.File, error)
	Mkdir(name string, perm fs.FileMode) error
}

// systemRoot is the rootDir for "/". An os.Root is not used for "/", because os.Root rejects every
// absolute symlink, although no symlink can lead out of "/".
type systemRoot struct{}

func (systemRoot) Name() string                              { return "/" }
func (systemRoot) Mkdir(name string, perm fs.FileMode) error { return os.Mkdir("/"+name, perm) }
func (systemRoot) OpenFile(name string, flag int, perm fs.FileMode) (*os.File, error) {
	return os.OpenFile("/"+name, flag, perm)
}

// A host is the machine to configure. Its proc/sys and etc/sysctl.d are found under root.
type host struct{ root rootDir }

// ensure does the work of EnsureMayDetachMounts, after the options have been applied to c.
func (c config) ensure() (Status, error) {
	h := host{root: systemRoot{}}
	if c.root != "" && filepath.Clean(c.root) != "/" {
		root, err := os.OpenRoot(c.root)
		if err != nil {
			return 0, pathError("use root", c.root, err)
		}
		defer root.Close()
		h.root = root
	}
	status, err := h.ensureSetting()
	if err == nil && status != Absent && c.persist {
		err = h.pathError("write", dropInDir+"/"+dropInName, h.persist())
	}
	return status, err
}

// ensureSetting turns the setting on if it exists and is off, and returns the state that it found.
func (h host) ensureSetting() (Status, error) {
	// Check that proc/sys exists. Otherwise an unmounted /proc would be mistaken for a kernel that
	// does not have the setting.
	dir, err := h.root.OpenFile("proc/sys", os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return 0, h.pathError("look for settings in", "proc/sys", err)
	}
	dir.Close()
	switch value, err := h.read(settingPath); {
	case errors.Is(err, fs.ErrNotExist):
		return Absent, nil
	case err != nil:
		return 0, h.pathError("read", settingPath, err)
	case strings.TrimSpace(value) == "1":
		return AlreadySet, nil
	}
	if err := h.turnOn(); err != nil {
		return 0, h.pathError("write", settingPath, err)
	}
	return Changed, nil
}

// turnOn writes 1 to the setting, and fails unless the setting reads back as 1. A write can succeed
// without effect, for example if /dev/null has been bind-mounted over the file.
func (h host) turnOn() error {
	file, err := h.root.OpenFile(settingPath, os.O_WRONLY|os.O_TRUNC|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.WriteString("1\n"); err != nil {
		return err
	}
	value, err := h.read(settingPath)
	if err == nil && strings.TrimSpace(value) != "1" {
		return fmt.Errorf("it reads %q after 1 was written", value)
	}
	return err
}

// read returns up to 4096 bytes of the named file. O_NONBLOCK keeps the open from blocking if the
// file is a FIFO.
func (h host) read(name string) (string, error) {
	file, err := h.root.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return "", err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, 4096))
	return string(content), err
}

// pathError describes a failure of op on name, which is relative to h.root. It returns nil if err is
// nil.
func (h host) pathError(op, name string, err error) error {
	if err == nil {
		return nil
	}
	return pathError(op, filepath.Join(h.root.Name(), name), err)
}
