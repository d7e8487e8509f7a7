package worker

import (
	"reflect"
	"unsafe"
)

// An Owner stands for a caller's mounter, which is promised that its unmounts count as
// in flight for later calls that are given the same one, and for no others.
type Owner struct{ mounter reflect.Value }

// NewOwner takes a pointer to the interface value that holds the mounter.
func NewOwner[Mounter comparable](m *Mounter) *Owner { return &Owner{reflect.ValueOf(m).Elem()} }

// Is reports whether both stand for the same mounter, or both are nil.
func (o *Owner) Is(other *Owner) bool {
	return o == other || o != nil && other != nil && identical(o.mounter, other.mounter)
}

// identical is == for addressable values, except that it does not panic on a struct that
// holds a func, as hand-written fakes do. Those are compared by their memory, which tells
// the method values of two receivers apart though their code is the same.
func identical(a, b reflect.Value) bool {
	switch {
	case a.Type() != b.Type():
		return false
	case a.Comparable():
		return b.Comparable() && a.Equal(b)
	case a.Kind() == reflect.Interface:
		return !b.IsNil() && identical(contentOf(a), contentOf(b))
	case a.Kind() != reflect.Struct:
		return memoryOf(a) == memoryOf(b)
	}
	for i := range a.NumField() {
		if !identical(a.Field(i), b.Field(i)) {
			return false
		}
	}
	return true
}

// contentOf returns an addressable copy of what an interface holds, be that an unexported field.
func contentOf(v reflect.Value) reflect.Value {
	content := reflect.NewAt(v.Type(), v.Addr().UnsafePointer()).Elem().Elem()
	copied := reflect.New(content.Type()).Elem()
	copied.Set(content)
	return copied
}

func memoryOf(v reflect.Value) string {
	return unsafe.String((*byte)(v.Addr().UnsafePointer()), v.Type().Size())
}
