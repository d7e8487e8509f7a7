package mounttest

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/teardown/teardown/internal/mounttree"
	"github.com/teardown/teardown/internal/survey"
)

var (
	// optionalField matches an optional field of a mountinfo line, such as "shared:1" or
	// "unbindable". It accepts any tag or tag:value, because a later kernel may add new tags.
	optionalField = regexp.MustCompile(`^[a-z][a-z0-9_]*(:[!-~]*)?$`)
	// nonKernelEscape matches a backslash escape that JSON, Markdown or a shell has added to a
	// path, such as \_, \303 or \u00e9. The kernel escapes only ASCII characters, and always in
	// octal, as in \040.
	nonKernelEscape = regexp.MustCompile(`\\([[:punct:]]|[23][0-7][0-7]|u[[:xdigit:]]{4})`)

	errColour = errors.New(`it has colour codes (terminal escapes); capture it without them, ` +
		`as with grep --color=never, or write an ESC in a name as \033`)
	errFields = errors.New(`want six or more fields, " - " and three more; was it cut or wrapped?`)
)

// parseLine parses one line of mountinfo. The library leaves that to moby's package mountinfo, whose
// parser exists only on Linux, and takes a number that it cannot read for 0. The fake has to work
// everywhere, and a pasted line may be damaged. A line looks like this:
//
//	90 25 0:61 / /mnt rw shared:9 - nfs4 server:/export rw,vers=4.2
//
// The fields before " - " are the mount ID, the parent ID, the device, the mount's root directory
// within its filesystem, the mount point, the mount options and any number of optional fields. The
// fields after " - " are the filesystem type, the source and the filesystem's options. Of
// the options, only an overlay's layers are returned.
func parseLine(line string) (m mounttree.Mount, layers []string, err error) {
	headText, tailText, found := strings.Cut(line, " - ")
	head := splitAtSpaces(headText)
	tail := splitAtSpaces(tailText)
	// The kernel writes an empty source as two spaces between the filesystem type and the options,
	// as in "tmpfs  rw". splitAtSpaces has dropped that empty field, so put it back.
	if len(tail) > 1 && isOptions(tail[1]) && strings.HasPrefix(strings.TrimLeft(tailText, " "), tail[0]+"  ") {
		tail = slices.Insert(tail, 1, "")
	}
	if !found || len(head) < 6 || len(tail) < 3 {
		return m, nil, errFields
	}
	m, err = fromFields(head, tail)
	err = cmp.Or(err, checkNames(head[3], head[4], tail[0], tail[1]), checkFieldPositions(head, tail))
	switch {
	case err != nil:
	case !mounttree.IsClean(m.Path):
		err = errors.New("the mount point is not an absolute, clean path")
	case !m.SetPropagation(strings.Join(head[6:], " ")) || max(m.PeerGroup, m.Master) >= 1<<63:
		// The limit leaves room for the IDs of the peer groups that the fake creates later.
		err = errors.New("a peer group is not a number that the kernel gives")
	case m.FSType == "overlay":
		layers = survey.LayerPaths(tail[2])
	}
	return m, layers, err
}

// fromFields decodes the fields before and after " - ", other than the optional ones.
func fromFields(head, tail []string) (m mounttree.Mount, err error) {
	number := func(what, digits string, bits int) uint64 {
		value, parseErr := strconv.ParseUint(digits, 10, bits)
		if parseErr != nil && err == nil {
			err = fmt.Errorf("the %s is not a number from 0 to %d", what, uint64(1)<<bits-1)
		}
		return value
	}
	major, minor, _ := strings.Cut(head[2], ":")
	m = mounttree.Mount{
		// IDs are limited to 63 bits, so that the fake can give higher IDs to the mounts that it adds.
		ID:       number("mount ID", head[0], 63),
		ParentID: number("parent ID", head[1], 63),
		Major:    uint32(number("major device number", major, 32)),
		Minor:    uint32(number("minor device number", minor, 32)),
		Path:     mounttree.Unescape(head[4]),
		FSType:   mounttree.Unescape(tail[0]),
		Source:   mounttree.Unescape(tail[1]),
	}
	m.SetFSRoot(mounttree.Unescape(head[3]))
	return m, err
}

// splitAtSpaces splits text into fields at each run of spaces, so that a table with aligned columns
// can be read. Unlike strings.Fields, it does not split at other white space, which can be part of
// a path.
func splitAtSpaces(text string) []string {
	return strings.FieldsFunc(text, func(char rune) bool { return char == ' ' })
}

// checkNames returns an error if a field contains a colour code or a NUL byte, or if one of the two
// paths contains an escape that the kernel does not write. Without this check, the damage would
// silently become part of the name.
func checkNames(fsRoot, mountPoint, fstype, source string) error {
	switch names := fsRoot + " " + mountPoint + " " + fstype + " " + source; {
	case slices.ContainsFunc([]string{fsRoot, mountPoint, fstype, source}, hasColour):
		return errColour
	case strings.Contains(names, "\x00"), strings.Contains(names, `\000`):
		return errors.New("a name holds a NUL byte")
	case hasNonKernelEscape(fsRoot), hasNonKernelEscape(mountPoint):
		return errors.New(`a path has a backslash that the kernel did not write, as from JSON or Markdown; a real one is \134`)
	}
	return nil
}

// checkFieldPositions returns an error if the fields of a line have shifted, for example because
// two lines were joined or a path contains an unescaped space. head and tail are the fields before
// and after " - ". The two lists of options are not validated, because the fake needs little of them.
// They are used only to tell whether the other fields are in the right positions.
func checkFieldPositions(head, tail []string) error {
	options := head[5]
	optional := head[6:]
	afterSource := tail[2:]
	hasManyFields := len(optional)+len(afterSource) > 3
	switch {
	case hasManyFields && entryStart.MatchString(strings.Join(slices.Concat(head[3:], tail), " ")):
		return errors.New("it holds two entries; were two lines joined?")
	case slices.ContainsFunc(optional, isOptions), !isOptions(afterSource[0]) && slices.ContainsFunc(afterSource, isOptions):
		// A list of options comes later in the line than it should, so an earlier field was split
		// in two.
		return errors.New(`a path or the source has a bare space, where the kernel writes \040; ` +
			`in Go, paste it between backquotes`)
	case strings.Contains(options, ":"), strings.ContainsFunc(tail[0], unicode.IsSpace):
		return errors.New("a field is missing, or has run into the next")
	case slices.ContainsFunc(optional, func(field string) bool { return !optionalField.MatchString(field) }):
		return errors.New(`a field before " - " is not of the form shared:1`)
	}
	return nil
}

// isOptions reports whether field looks like a list of mount options. In mountinfo, such a list
// always starts with "rw" or "ro".
func isOptions(field string) bool {
	first, _, _ := strings.Cut(field, ",")
	return first == "rw" || first == "ro"
}

func hasNonKernelEscape(field string) bool {
	return strings.Contains(field, `\`) && nonKernelEscape.MatchString(field)
}
