package fusetest

import (
	"context"
	"hash/fnv"
	"strings"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
)

// A caseBlindNode is a file of a CaseBlind server, under one spelling of its path.
type caseBlindNode struct {
	fs.Inode
	backing  string
	spelling string // the path below the mount point, as it was looked up
}

func (n *caseBlindNode) child(name string) *caseBlindNode {
	return &caseBlindNode{backing: n.backing, spelling: n.spelling + "/" + name}
}

func (n *caseBlindNode) stored() string { return n.backing + strings.ToLower(n.spelling) }

func (n *caseBlindNode) stat(out *fuse.Attr) syscall.Errno {
	var st syscall.Stat_t
	if err := syscall.Lstat(n.stored(), &st); err != nil {
		return fs.ToErrno(err)
	}
	out.FromStat(&st)
	out.Ino = 0 // go-fuse fills in the number that Lookup chose
	return fs.OK
}

func (n *caseBlindNode) Lookup(ctx context.Context, name string, out *fuse.EntryOut) (*fs.Inode, syscall.Errno) {
	child := n.child(name)
	if errno := child.stat(&out.Attr); errno != fs.OK {
		return nil, errno
	}
	number := fnv.New32a()
	number.Write([]byte(child.spelling))
	return n.NewInode(ctx, child, fs.StableAttr{Mode: out.Mode, Ino: uint64(number.Sum32())}), fs.OK
}

func (n *caseBlindNode) Getattr(_ context.Context, _ fs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	return n.stat(&out.Attr)
}

func (n *caseBlindNode) Readdir(context.Context) (fs.DirStream, syscall.Errno) {
	return fs.NewLoopbackDirStream(n.stored())
}

func (n *caseBlindNode) Unlink(_ context.Context, name string) syscall.Errno {
	return fs.ToErrno(syscall.Unlink(n.child(name).stored()))
}

func (n *caseBlindNode) Rmdir(_ context.Context, name string) syscall.Errno {
	return fs.ToErrno(syscall.Rmdir(n.child(name).stored()))
}
