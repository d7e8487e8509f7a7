package mounttest

import (
	"cmp"
	"errors"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/teardown/teardown/internal/mounttree"
)

var (
	// optionalField is any tag[:value], since a later kernel may have more of them.
	optionalField = regexp.MustCompile(`^[a-z][a-z0-9_]*(:[!-~]*)?$`)
	// foreignEscape is what JSON, Markdown or a shell adds. The kernel escapes ASCII alone, in octal.
	foreignEscape = regexp.MustCompile(`\\([[:punct:]]|[23][0-7][0-7]|u[[:xdigit:]]{4})`)

	errColour = errors.New(`it has colour codes (terminal escapes); capture it without them, as with grep --color=never, or write an ESC in a name as \033`)
	errFields = errors.New(`want six or more fields, " - " and three more; was it cut or wrapped?`)
)

// parseLine checks far more than the reader of the kernel's table does, since a pasted line may be damaged.
func parseLine(line string) (m mounttree.Mount, err error) {
	head, tail, found := strings.Cut(line, " - ")
	fields, last := splitAtSpaces(head), splitAtSpaces(tail)
	// The kernel writes an empty source as two spaces between the filesystem type and its options.
	if len(last) > 1 && isOptions(last[1]) && strings.HasPrefix(strings.TrimLeft(tail, " "), last[0]+"  ") {
		last = slices.Insert(last, 1, "")
	}
	if !found || len(fields) < 6 || len(last) < 3 {
		return m, errFields
	}
	m, err = mounttree.FromFields(fields, last)
	switch err = cmp.Or(err, checkNames(fields[3], fields[4], last[0], last[1]), checkPlaces(fields, last)); {
	case err != nil:
	case !mounttree.IsClean(m.Path):
		err = errors.New("the mount point is not an absolute, clean path")
	case !m.SetPropagation(strings.Join(fields[6:], " ")) || max(m.PeerGroup, m.Master) >= 1<<63:
		err = errors.New("a peer group is not a number that the kernel gives")
	}
	return m, err
}

// splitAtSpaces takes a run of spaces for one, as in a table whose columns were aligned. It does not
// split at other white space, which may be part of a name.
func splitAtSpaces(text string) []string {
	return strings.FieldsFunc(text, func(char rune) bool { return char == ' ' })
}

// checkNames refuses what would pass for a part of a name.
func checkNames(fsRoot, point, fstype, source string) error {
	switch names := fsRoot + " " + point + " " + fstype + " " + source; {
	case slices.ContainsFunc([]string{fsRoot, point, fstype, source}, hasColour):
		return errColour
	case strings.Contains(names, "\x00"), strings.Contains(names, `\000`):
		return errors.New("a name holds a NUL byte")
	case hasForeignEscape(fsRoot), hasForeignEscape(point):
		return errors.New(`a path has a backslash that the kernel did not write, as from JSON or Markdown; a real one is \134`)
	}
	return nil
}

// checkPlaces looks at the two fields of options, which are not kept, only as far as they
// show the other fields to be in their places.
func checkPlaces(fields, last []string) error {
	switch options, optional, afterSource := fields[5], fields[6:], last[2:]; {
	case len(optional)+len(afterSource) > 3 && entryStart.MatchString(strings.Join(slices.Concat(fields[3:], last), " ")):
		return errors.New("it holds two entries; were two lines joined?")
	case slices.ContainsFunc(optional, isOptions), !isOptions(afterSource[0]) && slices.ContainsFunc(afterSource, isOptions):
		return errors.New(`a path or the source has a bare space, where the kernel writes \040; in Go, paste it between backquotes`)
	case strings.Contains(options, ":"), strings.ContainsFunc(last[0], unicode.IsSpace):
		return errors.New("a field is missing, or has run into the next")
	case slices.ContainsFunc(optional, func(field string) bool { return !optionalField.MatchString(field) }):
		return errors.New(`a field before " - " is not of the form shared:1`)
	}
	return nil
}

// isOptions goes by the first option, which is always one of two.
func isOptions(field string) bool {
	first, _, _ := strings.Cut(field, ",")
	return first == "rw" || first == "ro"
}

func hasForeignEscape(field string) bool {
	return strings.Contains(field, `\`) && foreignEscape.MatchString(field)
}
