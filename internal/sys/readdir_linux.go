package sys

import (
	"encoding/binary"
	"iter"

	"golang.org/x/sys/unix"
)

// This file reads directories with getdents64(2), into a buffer that the caller provides.

// A DirEntry is one name in a directory.
type DirEntry struct {
	Name  string
	Inode uint64 // the entry's inode number; for a mount point, that of the file underneath the mount
	Type  uint8  // a DT_ constant; some filesystems give DT_UNKNOWN for every entry
	Next  int64  // the offset to pass to lseek(2) to continue reading after this entry
}

// IsDot reports whether the entry is "." or "..".
func (e DirEntry) IsDot() bool { return e.Name == "." || e.Name == ".." }

// MayBeDir reports whether the entry is a directory or is of unknown type.
func (e DirEntry) MayBeDir() bool { return e.Type == unix.DT_DIR || e.Type == unix.DT_UNKNOWN }

// A Batch holds the raw records that one getdents64 call returned. An empty Batch means that the
// end of the directory was reached, or that the call failed.
type Batch []byte

// ReadBatch reads the next entries of dir into buffer. The result is a slice of buffer.
func ReadBatch(dir FD, buffer []byte) (Batch, error) {
	n, err := RetryInt(func() (int, error) { return unix.Getdents(dir.Int(), buffer) })
	return buffer[:max(n, 0)], err
}

// ReadDir calls visit for each entry of dir other than "." and "..", until visit returns false.
func ReadDir(dir FD, buffer []byte, visit func(DirEntry) (more bool)) error {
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

// Entries returns an iterator over the entries in the batch, including "." and "..".
func (b Batch) Entries() iter.Seq[DirEntry] {
	// These are the byte offsets of the fields of struct linux_dirent64, which are the same on every
	// architecture. The inode number is at offset 0.
	const (
		offsetAt = 8
		lengthAt = 16
		typeAt   = 18
		nameAt   = 19
	)
	return func(yield func(DirEntry) bool) {
		for rest := b; len(rest) > 0; {
			record := rest[:binary.NativeEndian.Uint16(rest[lengthAt:])]
			rest = rest[len(record):]
			entry := DirEntry{
				Name:  unix.ByteSliceToString(record[nameAt:]),
				Inode: binary.NativeEndian.Uint64(record),
				Type:  record[typeAt],
				Next:  int64(binary.NativeEndian.Uint64(record[offsetAt:])),
			}
			if !yield(entry) {
				return
			}
		}
	}
}
