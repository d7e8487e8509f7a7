package sys

import (
	"cmp"
	"context"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
)

const none = -1

// A Namespace is the mount namespace and root of a thread, kept so that other threads
// can work there. They must: from the wrong namespace, rmdir and unlink succeed
// on the caller's mount points and detach them.
type Namespace struct {
	ID NamespaceID

	proc int // a procfs that shows this process, or none
	// Both are none when ordinary threads are in this view already.
	namespace, root int
	// hasStatmount is asked anew by each call, since a filter can come at any time.
	hasStatmount func() bool
	watches      chan Watch // not in use
}

// CurrentNamespace returns the view of the calling thread.
func CurrentNamespace() (*Namespace, error) {
	v := &Namespace{proc: none, namespace: none, root: none, watches: make(chan Watch, 8)}
	v.hasStatmount = sync.OnceValue(v.findStatmount)
	if err := v.capture(); err != nil {
		v.Close()
		return nil, err
	}
	return v, nil
}

func (v *Namespace) capture() (err error) {
	// A caller that has changed its view has locked its thread, so any other
	// goroutine is at home. Its /proc comes first: the caller's may be missing, or
	// belong to another PID namespace.
	var home NamespaceID
	var procErr error
	done := make(chan struct{})
	go func() {
		defer close(done)
		procErr = v.openProc()
		home, err = v.identifyThread()
	}()
	<-done
	if procErr == nil && v.proc == none {
		if procErr = v.openProc(); v.proc != none {
			home, err = NamespaceID{}, nil // only the caller sees a /proc, so workers have to be taken there
		}
	}
	if err = cmp.Or(procErr, err); err != nil {
		return err
	}
	if v.ID, err = v.identifyThread(); err != nil || v.ID == home {
		return err
	}
	if v.namespace, err = v.OpenThreadFile("ns/mnt", unix.O_RDONLY); err == nil {
		v.root, err = Open(unix.AT_FDCWD, "/", pinDir)
	}
	return cannotFollow(err)
}

// openProc succeeds without one if there is no /proc that shows this process.
func (v *Namespace) openProc() error {
	proc, err := Open(unix.AT_FDCWD, "/proc", pinDir)
	if err != nil {
		return unlessAbsent(err)
	}
	var fs unix.Statfs_t
	var self unix.Stat_t
	if err = unix.Fstatfs(proc, &fs); err == nil && fs.Type == unix.PROC_SUPER_MAGIC {
		if err = unix.Fstatat(proc, "self", &self, 0); err == nil {
			v.proc = proc
			return nil
		}
	}
	Close(proc)
	return unlessAbsent(err)
}

func (v *Namespace) identifyThread() (id NamespaceID, err error) {
	if id.Root, err = v.Identify(unix.AT_FDCWD, "/"); err != nil {
		return id, err
	}
	// Linux before 3.8 and some sandboxes have no such file. The root's mount then
	// stands for the namespace.
	namespace, err := v.OpenThreadFile("ns/mnt", unix.O_PATH)
	if err != nil {
		return id, unlessAbsent(err)
	}
	defer Close(namespace)
	st, err := Stat(namespace)
	id.Inode = st.Ino
	return id, err
}

func cannotFollow(err error) error {
	const text = "cannot follow the calling thread into its mount namespace and root"
	switch {
	case err == nil:
		return nil
	case IsOutOfResources(err):
		return fault.Prefix(text, err)
	}
	return fault.New(err, text+": "+err.Error(), "this needs /proc, CAP_SYS_ADMIN and CAP_SYS_CHROOT")
}

// Close releases the view. No thread may be entering it or using its /proc.
func (v *Namespace) Close() {
	for _, fd := range []int{v.proc, v.namespace, v.root} {
		if fd != none {
			Close(fd)
		}
	}
	for len(v.watches) > 0 {
		Close(int(<-v.watches))
	}
}

// Go calls f on a new goroutine in the view, or with the reason why it is not.
func (v *Namespace) Go(f func(error)) {
	if v.root == none {
		go f(nil)
		return
	}
	GoOnOwnThread(func(err error) {
		if err == nil {
			err = v.enter()
		}
		f(cannotFollow(err))
	})
}

// enter leaves the thread with the view's /proc as its working directory.
func (v *Namespace) enter() error {
	// setns drops a chroot and needs capabilities even into the same namespace, so
	// switch only what differs.
	id, err := v.identifyThread()
	if err == nil && id.Inode != v.ID.Inode {
		if err = unix.Setns(v.namespace, unix.CLONE_NEWNS); err == nil {
			id, err = v.identifyThread()
		}
	}
	if err == nil && id.Root != v.ID.Root {
		if err = unix.Fchdir(v.root); err == nil {
			err = unix.Chroot(".")
		}
	}
	if err != nil {
		return err
	}
	return unix.Fchdir(v.proc)
}

// InSlaveCopy calls f in a new copy of the view's mount namespace, and waits for it. Every
// mount there is a slave: an unmount in the copy spreads nowhere, while one outside still
// reaches the copy, which so keeps no filesystem alive. The copy ends with its thread.
func (v *Namespace) InSlaveCopy(ctx context.Context, f func() error) error {
	result := make(chan error)
	GoOnOwnThread(func(err error) {
		if err == nil && v.root != none {
			err = v.enter()
		}
		if err == nil {
			err = unix.Unshare(unix.CLONE_NEWNS)
		}
		if ctx.Err() != nil {
			result <- ctx.Err()
			return
		}
		if err == nil {
			err = MakeRslave("/")
		}
		if err != nil {
			result <- fault.Wrap(fault.New(err, "it goes only from a copy of the mount namespace, and none can be made: "+err.Error(),
				"this needs CAP_SYS_ADMIN, a seccomp filter that allows unshare and mount, and a / that is a mount point"), fault.ErrPropagation)
			return
		}
		result <- f()
	})
	return <-result
}

// GoOnOwnThread calls f on a thread that has a root and working directory of its
// own, and ends with f.
func GoOnOwnThread(f func(error)) {
	started := make(chan struct{})
	go func() {
		runtime.LockOSThread()
		close(started)
		if unix.Gettid() != unix.Getpid() {
			f(unix.Unshare(unix.CLONE_FS))
			return
		}
		// Go never ends its main thread, and /proc/self describes it. Hold it until
		// another thread has taken the work.
		GoOnOwnThread(f)
		runtime.UnlockOSThread()
	}()
	<-started
}
