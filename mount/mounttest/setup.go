package mounttest

import (
	"fmt"

	"github.com/teardown/teardown/internal/rootpath"
)

// Mount mounts a new filesystem of type fstype, such as "ext4" or "nfs4", on path, and returns m.
// The path need not exist on disk. If the mount that contains path is shared, the new mount
// propagates to the peers and slaves of the containing mount, as it would in the kernel.
func (m *Mounter) Mount(path, fstype string) *Mounter {
	return m.setUp(func(ns *namespace) { ns.attach(ns.newFilesystem(fstype), mustCleanAbs(path)) })
}

// Bind does in the fake what mount --bind source target does, and returns m.
func (m *Mounter) Bind(source, target string) *Mounter { return m.bind(source, target, false) }

// BindRecursive does in the fake what mount --rbind source target does, and returns m. Unlike
// [Mounter.Bind], it also binds the mounts below source.
func (m *Mounter) BindRecursive(source, target string) *Mounter { return m.bind(source, target, true) }

func (m *Mounter) bind(source, target string, recursive bool) *Mounter {
	return m.setUp(func(ns *namespace) { ns.attach(ns.newBind(mustCleanAbs(source), recursive), mustCleanAbs(target)) })
}

// A Propagation is the propagation type of a mount. It decides whether mounting or unmounting
// something under that mount is repeated under other mounts; see mount_namespaces(7).
type Propagation int

const (
	// Private mounts do not propagate mounts and unmounts to other mounts, and receive none.
	Private Propagation = iota
	// Shared mounts propagate mounts and unmounts to their peers and slaves, and receive them from
	// their peers. A bind of a shared mount is a peer of that mount.
	Shared
	// Slave mounts receive mounts and unmounts from the mounts that were their peers, but propagate
	// none back.
	Slave
)

// SetPropagation does in the fake what mount --make-private, --make-shared or --make-slave does on
// path, and returns m. The mounts below path keep their propagation types. SetPropagation panics if
// path is not a mount point.
func (m *Mounter) SetPropagation(path string, p Propagation) *Mounter {
	return m.setUp(func(ns *namespace) {
		n := ns.visibleMountOn(mustCleanAbs(path))
		if n == nil {
			panic(fmt.Sprintf("mounttest: %q is not a mount point", path))
		}
		ns.setPropagation(n, p)
	})
}

// setUp calls change with m.mu held. It returns m so that the setup methods can be chained.
func (m *Mounter) setUp(change func(*namespace)) *Mounter {
	m.mu.Lock()
	defer m.mu.Unlock()
	change(&m.ns)
	m.wake()
	return m
}

// mustCleanAbs returns path in the form that a mount table uses, absolute and clean, without
// resolving symlinks. It panics if path is empty or contains a NUL byte.
func mustCleanAbs(path string) string {
	if err := rootpath.Validate(path, rootpath.Rules{ReadOnly: true}); err != nil {
		panic(fmt.Sprintf("mounttest: %q: %v", path, err))
	}
	return rootpath.CleanAbs(path)
}
