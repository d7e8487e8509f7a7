package mount

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/teardown/teardown/internal/kernel"
	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/worker"
)

// A backend is a Mounter as seen from a task. The kernel is called directly,
// since the task is in the right namespace already.
type backend struct {
	other Mounter // nil for the kernel
	owner string  // identifies other from call to call
}

func newBackend(m Mounter) backend {
	if _, isSystem := m.(system); isSystem || m == nil {
		return backend{}
	}
	return backend{other: m, owner: fmt.Sprintf("%T", m) + identify(reflect.ValueOf(m))}
}

// identify stands in for ==, which panics on a mounter that holds a func.
func identify(v reflect.Value) string {
	switch v.Kind() {
	case reflect.Pointer, reflect.Map, reflect.Chan, reflect.Func, reflect.Slice:
		return fmt.Sprintf(" %x", v.Pointer())
	case reflect.Interface:
		return identify(v.Elem())
	case reflect.Struct:
		fields := ""
		for i := range v.NumField() {
			fields += identify(v.Field(i))
		}
		return fields
	default:
		return fmt.Sprintf(" %v", v)
	}
}

func (b backend) list(t *worker.Task, q Query) ([]mounttree.Mount, error) {
	if b.other == nil {
		return kernel.Look(t, q.Root)
	}
	listed, err := b.other.List(t.Context, q)
	mounts := slices.Grow([]mounttree.Mount(nil), len(listed))
	for _, m := range listed {
		mounts = append(mounts, mounttree.Mount(m))
	}
	return mounts, err
}

func (b backend) unmount(t *worker.Task, m mounttree.Mount, mode Mode) error {
	if b.other == nil {
		return kernel.Unmount(t, m, kernel.Mode(mode))
	}
	if err := t.BeginUnmount(m.Path); err != nil {
		return err
	}
	return b.other.Unmount(t.Context, Mount(m), mode)
}

func (b backend) makeSlave(t *worker.Task, m mounttree.Mount) error {
	if b.other == nil {
		return kernel.MakeSlave(t, m)
	}
	if err := t.Err(); err != nil {
		return err
	}
	return b.other.MakeSlave(t.Context, Mount(m))
}
