package sys

// An FD is an open file descriptor. The zero FD holds none, and a system call on it fails with EBADF.
//
// Each descriptor has one owner, which closes it: the caller of the function that returned the FD.
// A function that is given an FD only borrows the descriptor, unless its comment says that it takes it.
type FD struct {
	plusOne int // the descriptor's number plus one, so that the zero FD is not standard input
}

// Int returns the descriptor's number for a system call, or -1 if fd holds no descriptor.
func (fd FD) Int() int { return fd.plusOne - 1 }

// IsOpen reports whether fd holds a descriptor.
func (fd FD) IsOpen() bool { return fd.plusOne > 0 }
