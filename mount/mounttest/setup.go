package mounttest

import (
	"fmt"

	"github.com/teardown/teardown/internal/rootpath"
)

// Mount mounts a new filesystem of that type, such as "ext4" or "nfs4", on path.
func (m *Mounter) Mount(path, fstype string) *Mounter {
	return m.setUp(func(w *world) { w.attach(w.newFilesystem(fstype), spell(path)) })
}

// Bind is mount --bind source target.
func (m *Mounter) Bind(source, target string) *Mounter { return m.bind(source, target, false) }

// BindRecursive is mount --rbind source target.
func (m *Mounter) BindRecursive(source, target string) *Mounter { return m.bind(source, target, true) }

func (m *Mounter) bind(source, target string, recursive bool) *Mounter {
	return m.setUp(func(w *world) { w.attach(w.bind(spell(source), recursive), spell(target)) })
}

// A Propagation is a way in which a mount shares mounts and unmounts with others.
type Propagation int

const (
	// Private mounts neither send nor receive.
	Private Propagation = iota
	// Shared mounts send to their peers and slaves, and receive from their peers.
	Shared
	// Slave mounts receive from their former peers.
	Slave
)

// SetPropagation is mount --make-private, --make-shared or --make-slave on path,
// which must be a mount point.
func (m *Mounter) SetPropagation(path string, p Propagation) *Mounter {
	return m.setUp(func(w *world) {
		n := w.top(spell(path))
		if n == nil {
			panic(fmt.Sprintf("mounttest: %q is not a mount point", path))
		}
		w.setPropagation(n, p)
	})
}

func (m *Mounter) setUp(change func(*world)) *Mounter {
	m.mu.Lock()
	defer m.mu.Unlock()
	change(&m.world)
	return m
}

func spell(path string) string {
	if err := rootpath.Validate(path, rootpath.Rules{ReadOnly: true}); err != nil {
		panic(fmt.Sprintf("mounttest: %q: %v", path, err))
	}
	return rootpath.CleanAbs(path)
}
