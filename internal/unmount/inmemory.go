package unmount

import (
	"reflect"
	"sync/atomic"
)

// InMemory is the type of a field by which mounttest's Mounter is known.
type InMemory struct{}

// anyInMemory keeps a program that has no fake from looking into its mounters at all.
var anyInMemory atomic.Bool

// NewInMemory returns the value for that field.
func NewInMemory() InMemory {
	anyInMemory.Store(true)
	return InMemory{}
}

// maxWrappers ends the search in a wrapper that holds itself.
const maxWrappers = 8

// IsInMemory reports whether m is mounttest's Mounter, or a struct that has mounters in its
// fields and all of them are. A method could not tell: a wrapper that embeds the interface
// would hide it, and one that embeds the fake beside the system's mounter would inherit it.
func IsInMemory[Mounter any](m Mounter) bool {
	return anyInMemory.Load() && isInMemory(reflect.ValueOf(m), reflect.TypeFor[Mounter](), maxWrappers)
}

// isInMemory reads no field but the mounters, so the wrapper's own may be in use.
func isInMemory(v reflect.Value, mounter reflect.Type, wrappers int) (found bool) {
	for v.Kind() == reflect.Interface || v.Kind() == reflect.Pointer {
		v = v.Elem()
	}
	if v.Kind() != reflect.Struct || wrappers < 0 {
		return false
	}
	for i := range v.NumField() {
		switch field := v.Field(i); {
		case field.Type() == reflect.TypeFor[InMemory]():
			return true
		case !field.Type().Implements(mounter) && !reflect.PointerTo(field.Type()).Implements(mounter):
		case !isInMemory(field, mounter, wrappers-1):
			return false
		default:
			found = true
		}
	}
	return found
}
