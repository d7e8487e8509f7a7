package rootpath

import (
	"io/fs"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/sys"
)

// This file checks the paths that the kernel reports for open files. Such a path is only a hint.

var errUnreachable = fault.Offer(fault.New(fs.ErrInvalid, "it leads into another mount namespace, or under a mount that hides it",
	"give an absolute path that does not run through /proc"), "use InNamespace for another namespace", "InNamespace")

// checkPathLeadsToMount returns errUnreachable unless reportedPath leads to the same mount as the file
// that openFile opens. reportedPath is the path that the kernel reports for that file, through getcwd or
// a link in /proc. Such a path leads elsewhere if the file is in another mount namespace or is hidden by
// a later mount, and ends in " (deleted)" if the file has been removed.
func checkPathLeadsToMount(ns *sys.Namespace, reportedPath string, openFile func() (sys.FD, error)) error {
	fileMountID, err := ns.MountIDOf(openFile())
	if err != nil {
		return err
	}
	pathMountID, err := ns.MountIDOf(sys.OpenPathAbs(reportedPath))
	switch {
	case isMissing(err), err == unix.ELOOP, err == unix.EACCES:
		return errUnreachable
	case err != nil:
		return err
	case pathMountID != fileMountID, strings.HasSuffix(reportedPath, " (deleted)"):
		return errUnreachable
	}
	return nil
}

// mountTablePath returns the path of pathFD as the mount table would show it. openedPath is the path by
// which pathFD was opened. The two differ on a case-insensitive filesystem, where opening /mnt/DATA can
// give a file that the kernel calls /mnt/data. In any doubt, mountTablePath returns openedPath.
func mountTablePath(ns *sys.Namespace, pathFD sys.FD, openedPath string) (string, error) {
	kernelPath, err := ns.RealPath(pathFD)
	if err != nil || kernelPath == openedPath {
		return openedPath, err
	}
	// A different number of elements is no mere difference in case. For example, the kernel can name a
	// namespace file "net:[1]".
	if strings.Count(kernelPath, "/") != strings.Count(openedPath, "/") {
		return openedPath, nil
	}
	// The two paths also differ if the file has just been renamed. Rule that out by opening openedPath
	// again and checking that the kernel reports the same path.
	reopenedFD, err := sys.OpenPathAbs(openedPath)
	if err != nil {
		return openedPath, unlessMissing(err)
	}
	defer reopenedFD.Close()
	if again, err := ns.RealPath(reopenedFD); err != nil || again != kernelPath {
		return openedPath, err
	}
	return kernelPath, nil
}
