package sys

import (
	"cmp"
	"context"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/fault"
)

// A Namespace records the mount namespace and the "/" directory of the thread that called the
// library, so that worker goroutines can run with the same two. They differ from the rest of the
// process if the caller has locked its thread and used setns, unshare or chroot.
//
// Workers must not run in any other namespace. The kernel protects a mount point from rmdir and
// unlink only in the namespace that has the mount. From another namespace those calls succeed and
// detach the mount (is_local_mountpoint and detach_mounts, called by vfs_rmdir in fs/namei.c).
type Namespace struct {
	ID NamespaceID

	procFD FD // a /proc that shows this process, if one was found
	// namespaceFD and rootFD are the caller's mount namespace and "/", for workers to enter. Both
	// are closed if the process's other threads have the same namespace and "/" already.
	namespaceFD, rootFD FD
	// hasStatmount reports whether statmount and listmount may be called. The answer is cached for
	// this Namespace only, not for the process, because a seccomp filter can be installed at any time.
	hasStatmount func() bool
	idleWatches  chan Watch // open mountinfo descriptors that Unwatch has kept for reuse
}

// CurrentNamespace returns the Namespace of the calling thread. The caller must close it.
func CurrentNamespace() (*Namespace, error) {
	ns := &Namespace{idleWatches: make(chan Watch, 8)}
	ns.hasStatmount = sync.OnceValue(ns.detectStatmount)
	if err := ns.initFromCallingThread(); err != nil {
		ns.Close()
		return nil, err
	}
	return ns, nil
}

// initFromCallingThread opens /proc and sets ns.ID. If the calling thread's mount namespace or "/"
// differs from that of the process's other threads, it also opens both for workers to enter.
func (ns *Namespace) initFromCallingThread() (err error) {
	// Find the namespace of the process's other threads by asking from a new goroutine. A caller
	// that has switched namespaces has locked its thread, so the goroutine runs on another thread.
	// Open /proc from there too, because the caller's /proc may be missing, or may belong to
	// another PID namespace.
	var processID NamespaceID
	var procErr error
	done := make(chan struct{})
	go func() {
		defer close(done)
		procErr = ns.openProc()
		processID, err = ns.identifyThread()
	}()
	<-done
	if procErr == nil && !ns.procFD.IsOpen() {
		procErr = ns.openProc()
		if ns.procFD.IsOpen() {
			// Only the calling thread has a /proc, so its mounts differ from those of the other
			// threads. Clear processID, so that the comparison below makes workers switch.
			processID = NamespaceID{}
			err = nil
		}
	}
	if err = cmp.Or(procErr, err); err != nil {
		return err
	}
	ns.ID, err = ns.identifyThread()
	if err != nil || ns.ID == processID {
		return err
	}
	ns.namespaceFD, err = ns.OpenThreadFile("ns/mnt", unix.O_RDONLY)
	if err == nil {
		ns.rootFD, err = Open(Cwd, "/", pathDirFlags)
	}
	return explainEnterError(err)
}

// openProc sets ns.procFD to the current thread's /proc, if that is a procfs and shows this process.
// A procfs of an unrelated PID namespace does not, and its "self" link leads nowhere. If there is no
// usable /proc, openProc leaves ns.procFD unset and returns nil.
func (ns *Namespace) openProc() error {
	proc, err := Open(Cwd, "/proc", pathDirFlags)
	if err != nil {
		return ignoreAbsent(err)
	}
	var fs unix.Statfs_t
	var self unix.Stat_t
	if err = unix.Fstatfs(proc.Int(), &fs); err == nil && fs.Type == unix.PROC_SUPER_MAGIC {
		if err = unix.Fstatat(proc.Int(), "self", &self, 0); err == nil {
			ns.procFD = proc
			return nil
		}
	}
	proc.Close()
	return ignoreAbsent(err)
}

// identifyThread returns the NamespaceID of the thread that it runs on.
func (ns *Namespace) identifyThread() (id NamespaceID, err error) {
	id.Root, err = ns.Identify(Cwd, "/")
	if err != nil {
		return id, err
	}
	// The file ns/mnt is missing before Linux 3.8 and in some sandboxes. id.Inode then stays 0, and
	// the mount ID in id.Root tells namespaces apart, since a mount belongs to only one namespace.
	namespace, err := ns.OpenThreadFile("ns/mnt", unix.O_PATH)
	if err != nil {
		return id, ignoreAbsent(err)
	}
	defer namespace.Close()
	st, err := Stat(namespace)
	id.Inode = st.Ino
	return id, err
}

// explainEnterError adds an explanation and a hint to an error that keeps workers from entering the
// caller's namespace. It returns nil if err is nil.
func explainEnterError(err error) error {
	const text = "cannot follow the calling thread into its mount namespace and root"
	switch {
	case err == nil:
		return nil
	case IsOutOfResources(err):
		return fault.Prefix(text, err)
	}
	return fault.New(err, text+": "+err.Error(), "this needs /proc, CAP_SYS_ADMIN and CAP_SYS_CHROOT")
}

// Close closes the descriptors that ns holds. It must not be called while a goroutine is still
// entering the namespace or reading /proc through ns.
func (ns *Namespace) Close() {
	ns.procFD.Close()
	ns.namespaceFD.Close()
	ns.rootFD.Close()
	for len(ns.idleWatches) > 0 {
		watch := <-ns.idleWatches
		watch.Close()
	}
}

// Go calls f(nil) on a new goroutine that has the mount namespace and "/" recorded in ns. If the
// goroutine cannot switch to them, f is called with the error instead, and must not touch any path.
func (ns *Namespace) Go(f func(error)) {
	if !ns.rootFD.IsOpen() {
		go f(nil)
		return
	}
	GoOnOwnThread(func(err error) {
		if err == nil {
			err = ns.enter()
		}
		f(explainEnterError(err))
	})
}

// enter switches the current thread, which must come from GoOnOwnThread, to the mount namespace and
// "/" recorded in ns. It then makes /proc the working directory, which ProcFDPath relies on.
func (ns *Namespace) enter() error {
	// Call setns and chroot only if they are needed. Even into the thread's current namespace, setns
	// requires CAP_SYS_ADMIN and CAP_SYS_CHROOT and undoes a chroot (mntns_install in fs/namespace.c).
	id, err := ns.identifyThread()
	if err == nil && id.Inode != ns.ID.Inode {
		if err = unix.Setns(ns.namespaceFD.Int(), unix.CLONE_NEWNS); err == nil {
			id, err = ns.identifyThread()
		}
	}
	if err == nil && id.Root != ns.ID.Root {
		if err = unix.Fchdir(ns.rootFD.Int()); err == nil {
			err = unix.Chroot(".")
		}
	}
	if err != nil {
		return err
	}
	return unix.Fchdir(ns.procFD.Int())
}

// InSlaveCopy calls f in a temporary copy of the mount namespace, waits for f, and returns its error.
// The copy is made as by "unshare --mount --propagation slave", and is destroyed when f's thread
// exits. If ctx ends before the copy is made, f is not called.
//
// Because "/" is a recursive slave in the copy, what f unmounts there stays mounted everywhere else.
// Unmounts under shared mounts of the original namespace still propagate into the copy, so the copy
// does not keep those filesystems alive.
func (ns *Namespace) InSlaveCopy(ctx context.Context, f func() error) error {
	result := make(chan error)
	GoOnOwnThread(func(err error) {
		if err == nil && ns.rootFD.IsOpen() {
			err = ns.enter()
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
			text := "it can be removed only from a copy of the mount namespace, and none can be made: " + err.Error()
			const hint = "this needs CAP_SYS_ADMIN, a seccomp filter that allows unshare and mount, and a / that is a mount point"
			result <- fault.Wrap(fault.New(err, text, hint), fault.ErrPropagation)
			return
		}
		result <- f()
	})
	return <-result
}

// InMountNamespace calls f on a thread in the mount namespace that is open as fd, waits for f, and
// returns its error. That needs CAP_SYS_ADMIN and CAP_SYS_CHROOT.
func InMountNamespace(fd FD, f func() error) error {
	result := make(chan error)
	GoOnOwnThread(func(err error) {
		if err == nil {
			err = unix.Setns(fd.Int(), unix.CLONE_NEWNS)
		}
		if err == nil {
			err = f()
		}
		result <- err
	})
	return <-result
}

// GoOnOwnThread calls f on a new goroutine that is locked to a thread, and does not wait for f. The
// thread first calls unshare(CLONE_FS), and f receives the error of that call. If the error is nil,
// f can use setns, chroot and chdir without affecting other threads. The thread is never unlocked,
// so the Go runtime ends it when f returns instead of reusing it for other goroutines.
func GoOnOwnThread(f func(error)) {
	started := make(chan struct{})
	go func() {
		runtime.LockOSThread()
		close(started)
		if unix.Gettid() != unix.Getpid() {
			f(unix.Unshare(unix.CLONE_FS))
			return
		}
		// The goroutine is on the main thread, which must not run f. Go never ends the main thread,
		// and /proc/self describes it, so /proc/self would show f's namespace for ever. Start again,
		// keeping the main thread locked until the new goroutine has locked a different thread.
		GoOnOwnThread(f)
		runtime.UnlockOSThread()
	}()
	<-started
}
