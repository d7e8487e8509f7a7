package kernel

// This file reads one mountinfo file, and has moby's package mountinfo parse it.

import (
	"bufio"
	"cmp"
	"errors"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// errUnparsableLine replaces moby's errors. Those quote the line, whose source may hold a password.
var errUnparsableLine = errors.New("the mount table has a line that cannot be parsed")

// A parser holds the settings for one read of a mountinfo file. All are optional.
type parser struct {
	// dir is the directory in /proc of the thread whose file is read, or "" for the calling thread.
	dir string
	// enough is asked after each mount whether the mounts so far will do.
	enough func([]mounttree.Mount) bool
	// expectedLines is an estimate of the number of lines, used to preallocate the mounts.
	expectedLines int
	// overlays receives the filesystem options of each overlayfs mount by mountinfo ID.
	overlays map[uint64]string
}

// parse returns the mounts in the text of a mountinfo file, in order.
func (p parser) parse(text io.Reader) ([]mounttree.Mount, error) {
	mounts := make([]mounttree.Mount, 0, p.expectedLines)
	lines := &shortLines{text: bufio.NewReader(text), held: map[string]string{}}
	_, err := mountinfo.GetMountsFromReader(lines, func(info *mountinfo.Info) (skip, stop bool) {
		m := mounttree.Mount{
			ID:       uint64(info.ID),
			ParentID: uint64(info.Parent),
			Major:    uint32(info.Major),
			Minor:    uint32(info.Minor),
			Path:     lines.restore(info.Mountpoint),
			FSType:   lines.restore(info.FSType),
			Source:   lines.restore(info.Source),
		}
		m.SetFSRoot(lines.restore(info.Root))
		m.SetPropagation(info.Optional)
		if m.FSType == "overlay" && p.overlays != nil {
			p.overlays[m.ID] = lines.restore(info.VFSOptions)
		}
		if len(mounts) == cap(mounts) {
			// Double the capacity. append grows a large slice by only about a quarter, and so would
			// copy a large table about five times over.
			mounts = slices.Grow(mounts, len(mounts))
		}
		mounts = append(mounts, m)
		stop = p.enough != nil && p.enough(mounts)
		return !stop, stop // moby need keep no entry, but v0.6 does not stop at one that it skips.
	})
	if err != nil && !errors.Is(err, lines.err) {
		err = errUnparsableLine
	}
	return mounts, err
}

// shortLines passes a mountinfo file on to moby, with a placeholder for each field that moby might fail on.
// Before v0.8 it gives up on the whole table for a line of 64 KiB, or for a backslash that a filesystem has
// not escaped. proc_pid_mountinfo(5) describes the lines:
//
//	36 25 8:1 /dir /mount/point rw,noatime shared:1 master:2 - ext4 /dev/sda1 rw,discard
//
// The last field is always kept back: an overlay's options can fill megabytes, and others hold passwords.
type shortLines struct {
	text *bufio.Reader
	held map[string]string // the text that each placeholder stands for
	rest string            // what moby has yet to read of the current line
	err  error             // the error that has ended the text
}

func (s *shortLines) Read(buffer []byte) (int, error) {
	if s.rest == "" {
		var line string
		if line, s.err = s.text.ReadString('\n'); s.err != nil && (s.err != io.EOF || line == "") {
			return 0, s.err
		}
		s.rest = s.shorten(strings.TrimSuffix(line, "\n"))
	}
	n := copy(buffer, s.rest)
	s.rest = s.rest[n:]
	return n, nil
}

// shorten returns the line that moby is to read in place of line.
func (s *shortLines) shorten(line string) string {
	_, filesystem, _ := strings.Cut(line, " - ")
	fstype, afterType, _ := strings.Cut(filesystem, " ")
	_, options, _ := strings.Cut(afterType, " ")
	line = strings.TrimSuffix(line, options)
	if mayFail(line) {
		fields := strings.Split(line, " ")
		for i, field := range fields {
			if mayFail(field) {
				fields[i] = s.hold(mounttree.Unescape(field))
			}
		}
		line = strings.Join(fields, " ")
	}
	if fstype == "overlay" {
		line += s.hold(options)
	}
	return line + "\n"
}

// mayFail reports whether moby might fail on a part of a line. Only four fields can be long.
func mayFail(text string) bool { return len(text) > 8<<10 || strings.Contains(text, `\`) }

// hold returns a placeholder for text. It starts with a NUL byte, which no field contains.
func (s *shortLines) hold(text string) string {
	placeholder := "\x00" + strconv.Itoa(len(s.held))
	s.held[placeholder] = text
	return placeholder
}

// restore returns the text that a field stands for.
func (s *shortLines) restore(field string) string { return cmp.Or(s.held[field], field) }

// A taskReader reads a file in /proc, and stops as soon as its task is abandoned. The kernel gives a page
// for each read. Reading a whole table can take over a minute, because the kernel's time grows with the
// square of the number of mounts that are stacked on one mount point.
type taskReader struct {
	task *worker.Task
	fd   sys.FD
}

func (r taskReader) Read(buffer []byte) (int, error) {
	n, err := sys.Read(r.fd, buffer)
	r.task.NoteProgress()
	if err = cmp.Or(err, r.task.Ctx.Err()); err != nil || n == 0 {
		return 0, cmp.Or(err, io.EOF)
	}
	return n, nil
}
