package sys

import (
	"cmp"
	"encoding/binary"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"
)

// This file asks the kernel which directories are the layers of an overlay. No system call lists
// them. But to list an overlay's directory, the kernel reads that directory in every layer
// (ovl_dir_read_merged in fs/overlayfs/readdir.c), and fanotify(7) reports each of those reads.

// A LayerWatch finds those layers of overlays that lie on chosen filesystems. It is safe for
// concurrent use, also after Close, because a thread that was blocked in LayersOf may wake at any time.
type LayerWatch struct {
	namespace *Namespace

	mu    sync.Mutex
	group FD // the fanotify descriptor, closed by Close
	// mounts has, by filesystem ID, a directory on each mount through which layers are to be named.
	mounts map[unix.Fsid][]watchedMount
	// reads has, for each thread that is in LayersOf, the directories that it has read.
	reads  map[int][]directoryRead
	buffer [16 << 10]byte
}

type watchedMount struct {
	id  uint64
	dir FD
}

type directoryRead struct {
	filesystem unix.Fsid
	handle     unix.FileHandle
}

// A Layer is the path of a layer's directory, through the watched mount with that ID. The path is "/"
// if that mount does not show the directory.
type Layer struct {
	MountID uint64
	Path    string
}

// WatchLayers returns a LayerWatch, which the caller must close. It returns nil if the kernel cannot be
// asked: before Linux 5.1, without CAP_SYS_ADMIN, and under a seccomp filter, which might kill the
// process for calling fanotify_init.
func (ns *Namespace) WatchLayers() (*LayerWatch, error) {
	if !KernelAtLeast(5, 1) || !ns.HasNoSeccompFilter() {
		return nil, nil
	}
	const flags = unix.FAN_CLOEXEC | unix.FAN_NONBLOCK | unix.FAN_UNLIMITED_QUEUE | unix.FAN_REPORT_FID | unix.FAN_REPORT_TID
	group, err := own(unix.FanotifyInit(flags, unix.O_RDONLY))
	if err != nil {
		return nil, ignoreAbsent(err)
	}
	return &LayerWatch{namespace: ns, group: group, mounts: map[unix.Fsid][]watchedMount{}, reads: map[int][]directoryRead{}}, nil
}

// Add watches the filesystem of the directory pathFD, which is on the mount with the given ID. It must
// be called before LayersOf. It fails if the filesystem has no file handles, and with EXDEV for a
// btrfs subvolume.
func (w *LayerWatch) Add(pathFD FD, mountID uint64) error {
	dir, err := ReopenDir(pathFD)
	if err != nil {
		return err
	}
	var fs unix.Statfs_t
	err = unix.FanotifyMark(w.group.Int(), unix.FAN_MARK_ADD|unix.FAN_MARK_FILESYSTEM, unix.FAN_ACCESS|unix.FAN_ONDIR, dir.Int(), ".")
	if err := cmp.Or(err, unix.Fstatfs(dir.Int(), &fs)); err != nil {
		dir.Close()
		return err
	}
	w.mounts[fs.Fsid] = append(w.mounts[fs.Fsid], watchedMount{mountID, dir})
	return nil
}

// Close ends the watch.
func (w *LayerWatch) Close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	group := w.group
	go group.Close() // This waits for a grace period of the kernel's, which can take 20 ms.
	w.group = FD{}
	for _, mounts := range w.mounts {
		for _, m := range mounts {
			m.dir.Close()
		}
	}
	w.mounts = nil
}

// LayersOf lists the overlay's directory pathFD, and returns the directories on the watched
// filesystems that the kernel has read for that. It blocks if a layer is on a hung server.
//
// Work directories and data-only layers are not read. Nothing is read while another descriptor that
// has listed the directory is still open, because the kernel then answers from that listing.
func (w *LayerWatch) LayersOf(pathFD FD) ([]Layer, error) {
	dir, err := ReopenDir(pathFD)
	if err != nil {
		return nil, err
	}
	// Events name the thread that caused them. So stay on one thread, and first discard the events
	// that other goroutines have caused on it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	thread := unix.Gettid()
	w.mu.Lock()
	err = w.drain()
	w.reads[thread] = nil
	w.mu.Unlock()

	// A layer that fails ends the listing, but the layers above it have been read by then.
	_, listErr := ReadBatch(dir, make([]byte, 512))
	dir.Close()

	w.mu.Lock()
	defer w.mu.Unlock()
	defer delete(w.reads, thread)
	if err := cmp.Or(err, w.drain()); err != nil {
		return nil, err
	}
	layers, err := w.name(w.reads[thread])
	return layers, cmp.Or(err, listErr)
}

// drain reads the queued events, and adds those of the threads that are in LayersOf to w.reads.
func (w *LayerWatch) drain() error {
	// These are byte offsets in struct fanotify_event_metadata, and in the fanotify_event_info_fid that
	// follows it. The event's length is at offset 0.
	const (
		threadAt     = 20
		filesystemAt = 28
		handleSizeAt = 36
		handleTypeAt = 40
		handleAt     = 44
		largestEvent = 256
	)
	for w.group.IsOpen() {
		n, err := Read(w.group, w.buffer[:])
		if err == unix.EAGAIN {
			return nil
		} else if err != nil {
			return err
		}
		events := w.buffer[:n]
		field := func(at int) int32 { return int32(binary.NativeEndian.Uint32(events[at:])) }
		for ; len(events) > 0; events = events[field(0):] {
			thread := int(field(threadAt))
			if reads, listing := w.reads[thread]; listing && field(0) > handleAt {
				filesystem := unix.Fsid{Val: [2]int32{field(filesystemAt), field(filesystemAt + 4)}}
				handle := unix.NewFileHandle(field(handleTypeAt), events[handleAt:][:field(handleSizeAt)])
				w.reads[thread] = append(reads, directoryRead{filesystem, handle})
			}
		}
		// The queue was empty after this read. On a busy disk, waiting for EAGAIN might never end.
		if n < len(w.buffer)-largestEvent {
			return nil
		}
	}
	return nil
}

// name returns the path of each directory through each watched mount of its filesystem. Opening a
// file handle needs CAP_DAC_READ_SEARCH.
func (w *LayerWatch) name(reads []directoryRead) (layers []Layer, err error) {
	for _, read := range reads {
		for _, m := range w.mounts[read.filesystem] {
			fd, err := own(unix.OpenByHandleAt(m.dir.Int(), read.handle, unix.O_PATH|unix.O_CLOEXEC))
			if err == unix.ESTALE { // The layer has been deleted.
				continue
			} else if err != nil {
				return layers, err
			}
			path, err := w.namespace.RealPath(fd)
			fd.Close()
			if err != nil {
				return layers, err
			}
			layers = append(layers, Layer{m.id, cmp.Or(path, "/")})
		}
	}
	return layers, nil
}
