package sys

import "golang.org/x/sys/unix"

// Cwd stands for the working directory, where a system call takes the directory of a path.
var Cwd = FD{unix.AT_FDCWD + 1}

// own takes the two results of a system call that returns a new descriptor.
func own(number int, err error) (FD, error) {
	if err != nil {
		return FD{}, err
	}
	return FD{number + 1}, nil
}

// Close closes the descriptor, if fd holds one, and leaves fd without. It ignores errors, because
// the library writes to no descriptor.
func (fd *FD) Close() {
	if fd.IsOpen() {
		_ = unix.Close(fd.Int())
	}
	*fd = FD{}
}

// Replace closes fd and makes it the owner of next. It takes the two results of a call that opens a
// file, and returns the error, so that dir.Replace(OpenPath(dir, name)) steps down into name.
func (fd *FD) Replace(next FD, err error) error {
	fd.Close()
	*fd = next
	return err
}

// Dup returns a close-on-exec duplicate of fd.
func Dup(fd FD) (FD, error) { return own(unix.FcntlInt(uintptr(fd.Int()), unix.F_DUPFD_CLOEXEC, 0)) }

// Read reads from fd, as io.Reader does, except that the end of the file is 0 bytes and no error.
func Read(fd FD, buffer []byte) (int, error) {
	n, err := RetryInt(func() (int, error) { return unix.Read(fd.Int(), buffer) })
	return max(n, 0), err
}

// CloseKeepingNumber releases the file that fd refers to, but keeps the descriptor number in use by
// replacing the file with an eventfd. The owner must still close fd later. If no eventfd can be
// created, fd is left unchanged.
//
// Unlike Close, this is safe while another thread may be about to use /proc/self/fd/<fd>/name.
// That lookup fails with ENOTDIR. After a Close, the number could be reused for another directory,
// and the lookup would reach an unrelated file.
func CloseKeepingNumber(fd FD) {
	if placeholder, err := own(unix.Eventfd(0, unix.EFD_CLOEXEC)); err == nil {
		_ = unix.Dup3(placeholder.Int(), fd.Int(), unix.O_CLOEXEC)
		placeholder.Close()
	}
}
