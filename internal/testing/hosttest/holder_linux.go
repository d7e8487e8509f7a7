package hosttest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Holder takes one kind of reference to the mount at a directory, which has a file f.
var Holder = Program{Name: "hold", Main: func(args []string) error {
	runtime.LockOSThread()
	if err := references[args[0]](args[1]); err != nil {
		return err
	}
	fmt.Println("ready")
	time.Sleep(time.Hour)
	return nil
}}

var references = map[string]func(dir string) error{
	"map": func(dir string) error {
		return withFile(dir, func(fd int) error {
			_, err := unix.Mmap(fd, 0, 1, unix.PROT_READ, unix.MAP_SHARED)
			return err
		})
	},
	"map-to-write": func(dir string) error {
		fd, err := unix.Open(dir+"/f", unix.O_RDWR, 0)
		_, mapErr := unix.Mmap(fd, 0, 1, unix.PROT_WRITE, unix.MAP_SHARED)
		return errors.Join(err, mapErr, unix.Close(fd))
	},
	"long-path": func(dir string) error {
		err := os.Chdir(dir)
		for name := strings.Repeat("d", 255); err == nil && len(dir) <= unix.PathMax; dir += "/" + name {
			err = errors.Join(os.Mkdir(name, 0o755), os.Chdir(name))
		}
		_, openErr := unix.Open("f", unix.O_WRONLY|unix.O_CREAT, 0o644)
		return errors.Join(err, openErr, os.Chdir("/"))
	},
	"ring": func(dir string) error {
		return withFile(dir, func(fd int) error {
			const registerFiles = 2
			var params [120]byte
			files := int32(fd)
			ring, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, 1, uintptr(unsafe.Pointer(&params)), 0)
			if errno == 0 {
				_, _, errno = unix.Syscall6(unix.SYS_IO_URING_REGISTER, ring, registerFiles, uintptr(unsafe.Pointer(&files)), 1, 0, 0)
			}
			if errno != 0 {
				return errno
			}
			return nil
		})
	},
	"stuck-map":   lockMemoryMap,
	"thread-cwd":  func(dir string) error { return onLaterThread(unix.CLONE_FS, func() error { return unix.Chdir(dir) }) },
	"thread-root": func(dir string) error { return onLaterThread(unix.CLONE_FS, func() error { return unix.Chroot(dir) }) },
	"thread-file": func(dir string) error {
		return onLaterThread(unix.CLONE_FILES, func() error {
			_, err := unix.Open(dir+"/f", unix.O_RDONLY, 0)
			return err
		})
	},
	"socket":          func(dir string) error { return listen(dir + "/a socket") },
	"socket-relative": func(dir string) error { return errors.Join(os.Chdir(dir+"/.."), listen(filepath.Base(dir)+"/s")) },
	"socket-deleted":  func(dir string) error { return errors.Join(listen(dir+"/s"), os.Remove(dir+"/s")) },
	"socket-network":  func(dir string) error { return listen(dir + "/s") },
	"socket-symlink":  func(dir string) error { return errors.Join(os.Symlink(dir, "/link"), listen("/link/s")) },
}

// lockMemoryMap maps the files f and g of a FUSE mount. Once the file "lock" has appeared beside
// that, it waits for the server with its memory map locked.
func lockMemoryMap(dir string) error {
	var mapped [2]uintptr
	for i, name := range []string{"/f", "/g"} {
		fd, err := unix.Open(dir+name, unix.O_RDWR, 0)
		memory, mapErr := unix.Mmap(fd, 0, 1, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		if err != nil || mapErr != nil {
			return errors.Join(err, mapErr)
		}
		if mapped[i] = uintptr(unsafe.Pointer(&memory[0])); i == 0 {
			memory[0] = 1
		}
	}
	mem, err := os.Open("/proc/self/mem")
	mapOverF := func() {
		_, _, _ = unix.Syscall6(unix.SYS_MMAP, mapped[0], 1, unix.PROT_READ, unix.MAP_FIXED|unix.MAP_PRIVATE|unix.MAP_ANONYMOUS, 0, 0)
	}
	go func() {
		for unix.Access(filepath.Dir(dir)+"/lock", unix.F_OK) != nil {
			time.Sleep(time.Millisecond)
		}
		mapOverF() // newer kernels write the dirty page out under the lock
		// Older ones hold it to read g for /proc/self/mem, and a writer that waits stops all readers.
		time.AfterFunc(time.Second, mapOverF)
		_, _ = mem.ReadAt(make([]byte, 1), int64(mapped[1]))
	}()
	return err
}

func withFile(dir string, use func(fd int) error) error {
	fd, err := unix.Open(dir+"/f", unix.O_RDONLY, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return use(fd)
}

// onLaterThread runs f on a thread that is not the first, has something of its own, and lives on.
func onLaterThread(own int, f func() error) error {
	result := make(chan error)
	go func() {
		if runtime.LockOSThread(); unix.Gettid() == unix.Getpid() {
			result <- onLaterThread(own, f)
		} else if err := unix.Unshare(own); err != nil {
			result <- err
		} else {
			result <- f()
		}
		time.Sleep(time.Hour)
	}()
	return <-result
}

func listen(name string) error {
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	return errors.Join(err, unix.Bind(socket, &unix.SockaddrUnix{Name: name}), unix.Listen(socket, 1))
}

const headlessEnv = "TEARDOWN_TEST_HEADLESS"

// HeadlessMapper is a Holder that maps the file, and whose first thread then ends, which
// leaves /proc/PID empty.
func HeadlessMapper(t testing.TB, dir string) *exec.Cmd {
	t.Helper()
	cmd := Holder.Command(t)
	cmd.Env = append(cmd.Env, headlessEnv+"="+dir)
	return cmd
}

// Only init is sure to run on the first thread.
func init() {
	if dir := os.Getenv(headlessEnv); dir != "" && references["map"](dir) == nil {
		fmt.Println("ready")
		_, _, _ = unix.Syscall(unix.SYS_EXIT, 0, 0, 0)
	}
}
