package sys

import (
	"bytes"
	"encoding/binary"
	"iter"

	"golang.org/x/sys/unix"
)

// An Entry is one name in a directory.
type Entry struct {
	Name  string
	Inode uint64 // of the entry itself, whatever is mounted on it
	Type  uint8  // a DT_ value; some filesystems only ever give DT_UNKNOWN
	Next  int64  // where to seek to continue the listing after this entry
}

// A Batch is the result of one getdents call. It is empty at the end of a listing.
type Batch []byte

// ReadBatch reads the next entries of dir into buffer.
func ReadBatch(dir int, buffer []byte) (Batch, error) {
	n, err := RetryCount(func() (int, error) { return unix.Getdents(dir, buffer) })
	return buffer[:max(n, 0)], err
}

// List visits the entries of dir other than "." and "..", for as long as visit wants more.
func List(dir int, buffer []byte, visit func(Entry) (more bool)) error {
	for {
		batch, err := ReadBatch(dir, buffer)
		if len(batch) == 0 {
			return err
		}
		for entry := range batch.Entries() {
			if !entry.IsDot() && !visit(entry) {
				return nil
			}
		}
	}
}

// Entries yields the batch's entries, "." and ".." included.
func (b Batch) Entries() iter.Seq[Entry] {
	// The layout of struct linux_dirent64, the same on every architecture.
	const offsetAt, lengthAt, typeAt, nameAt = 8, 16, 18, 19
	return func(yield func(Entry) bool) {
		for rest := b; len(rest) > 0; {
			record := rest[:binary.NativeEndian.Uint16(rest[lengthAt:])]
			rest = rest[len(record):]
			name, _, _ := bytes.Cut(record[nameAt:], []byte{0})
			if !yield(Entry{string(name), binary.NativeEndian.Uint64(record), record[typeAt], int64(binary.NativeEndian.Uint64(record[offsetAt:]))}) {
				return
			}
		}
	}
}

// IsDot reports whether the entry is "." or "..".
func (e Entry) IsDot() bool { return e.Name == "." || e.Name == ".." }

// MayBeDir reports whether the listing allows that the entry is a directory.
func (e Entry) MayBeDir() bool { return e.Type == unix.DT_DIR || e.Type == unix.DT_UNKNOWN }
