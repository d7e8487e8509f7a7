package fusetest

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

func serve(args []string) error {
	root := &fs.LoopbackRoot{Path: args[0]}
	quirks := &quirks{names: args[2:]}
	root.NewNode = func(root *fs.LoopbackRoot, _ *fs.Inode, _ string, _ *syscall.Stat_t) fs.InodeEmbedder {
		return &node{fs.LoopbackNode{RootData: root}, quirks}
	}
	top := root.NewNode(root, nil, "", nil)
	if quirks.has(CaseBlind) {
		top = &caseBlindNode{backing: root.Path}
	}
	options := fuse.MountOptions{DirectMountStrict: true, Name: "test", DisableReadDirPlus: true}
	if _, err := fs.Mount(args[1], top, &fs.Options{MountOptions: options}); err != nil {
		return err
	}
	fmt.Println("ready")
	for {
		_ = unix.Pause()
	}
}

type quirks struct {
	names []string
	calls atomic.Int64
}

func (q *quirks) has(quirk Quirk) bool { return slices.Contains(q.names, string(quirk)) }

func (q *quirks) interrupts() bool {
	return q.has(Interrupting) && q.calls.Add(1)%2 == 1
}

type node struct {
	fs.LoopbackNode
	quirks *quirks
}

// hangSuffix names the file through which a test orders a hang. Its size counts
// down the lookups. If it is a directory, all of them hang.
const hangSuffix = ".hang."

func (n *node) Lookup(ctx context.Context, name string, out *fuse.EntryOut) (*fs.Inode, syscall.Errno) {
	order := n.RootData.Path + hangSuffix + name
	if info, err := os.Stat(order); err == nil && (info.IsDir() || os.Truncate(order, info.Size()-1) == nil && info.Size() == 1) {
		for ; err == nil; _, err = os.Stat(order) {
			time.Sleep(time.Millisecond)
		}
	}
	if n.quirks.has(Distant) {
		time.Sleep(70 * time.Millisecond)
	}
	return n.LoopbackNode.Lookup(ctx, name, out)
}

func (n *node) Unlink(ctx context.Context, name string) syscall.Errno {
	if n.quirks.interrupts() {
		return unix.EINTR
	}
	return n.LoopbackNode.Unlink(ctx, name)
}

func (n *node) Rmdir(ctx context.Context, name string) syscall.Errno {
	if n.quirks.interrupts() {
		return unix.EINTR
	}
	return n.LoopbackNode.Rmdir(ctx, name)
}

func (n *node) Readdir(context.Context) (fs.DirStream, syscall.Errno) {
	entries, err := os.ReadDir(n.RootData.Path + "/" + n.Path(nil))
	if n.quirks.has(Skipping) {
		entries = entries[:min(len(entries), 7)]
	}
	var listing []fuse.DirEntry
	for _, entry := range entries {
		listed := fuse.DirEntry{Name: entry.Name(), Mode: unix.S_IFREG}
		if n.quirks.has(Untyped) {
			listed.Mode = 0
		} else if entry.IsDir() {
			listed.Mode = unix.S_IFDIR
		}
		listing = append(listing, listed)
	}
	return fs.NewListDirStream(listing), fs.ToErrno(err)
}
