package mounttest

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
)

var (
	// entryStart matches the start of a mountinfo entry: mount ID, parent ID and device, as in
	// "25 1 8:1 ".
	entryStart = regexp.MustCompile(`\d+ +\d+ +\d+:\d+ `)
	// colourCode matches the start of a terminal escape sequence. It also matches the colour codes
	// of grep after their ESC bytes were dropped or replaced by text, as in "[01;31m[K" or
	// "^[[01;31m^[[K".
	colourCode = regexp.MustCompile(`\x1b[\[\](]|\[[\d;]*m.{0,6}\[K`)
)

func hasColour(text string) bool {
	return strings.ContainsAny(text, "\x1b[") && colourCode.MatchString(text)
}

// otherFormat is the end of the error message for input that lists mounts but is not mountinfo.
const otherFormat = ", another format, which has no mount IDs; capture /proc/self/mountinfo instead"

// mistakes lists common mistakes in copying a mount table, each with a pattern that recognizes the
// mistake and an error message. The first pattern that matches is used. The patterns are tried only
// on a line that parseLine has already refused, so they never cause a valid line to be refused.
var mistakes = []struct {
	pattern *regexp.Regexp
	cause   string
}{
	{
		regexp.MustCompile(`\x00`),
		"it has NUL bytes, as a binary file or UTF-16 without a byte order mark does; save it as UTF-8",
	},
	{colourCode, errColour.Error()},
	{regexp.MustCompile(`^\S+ on /.* \(.*\)( \[.*\])?$`), "it looks like the output of mount" + otherFormat},
	{regexp.MustCompile(`^\S+\s+/\S*\s+\S+\s+\S+\s+\d\s+\d$`), "it looks like /proc/mounts" + otherFormat},
	{
		regexp.MustCompile("^([A-Z:-]+ +)*TARGET\\b|^[│|\\pZ]*([├└]─|[|`]-)/|^/\\S* +\\S+ +\\S+ +r[ow](,\\S*)?$"),
		"it looks like the output of findmnt" + otherFormat,
	},
	{regexp.MustCompile(`^(\{$|(\{ *)?"filesystems":|SOURCE +FSTYPE )`), "it looks like the output of findmnt" + otherFormat},
	{regexp.MustCompile(`^Filesystem +\S`), "it looks like the output of df" + otherFormat},
	{regexp.MustCompile(`^-\d+ +\d+ +\d+:\d+ `), "the mount ID is negative, or the line is from a diff"},
	{regexp.MustCompile(`^\d+ +\d+ .* [–—−] `), `an editor has turned the "-" between its fields into a dash`},
	{regexp.MustCompile("^(```|~~~)"), "it is a code fence; give only the lines between the fences"},
}

var startsWithID = regexp.MustCompile(`^\d+([\s\pZ]|$)`)

// explainRefusal returns the error to report for a line that parseLine has refused with the error
// refusal. If the line shows a common mistake, such as a prefix from grep or the output of another
// command, the result names that mistake. Otherwise the result is refusal itself.
func explainRefusal(line string, refusal error) error {
	for _, mistake := range mistakes {
		if mistake.pattern.MatchString(line) {
			return errors.New(mistake.cause)
		}
	}
	switch start := entryStart.FindStringIndex(line); {
	case start != nil && start[0] > 0 && !strings.Contains(line[:start[0]], " - "):
		return errors.New("it has text before the mount ID, " +
			"such as the prefix of grep -n, grep -H, a log or a quotation; remove that")
	case strings.ContainsAny(line, "\t\u00a0\u2007\u200b\u202f") && startsWithID.MatchString(line):
		return fmt.Errorf("it has a tab or a non-breaking space, which does not separate fields: %w", refusal)
	case errors.Is(refusal, errFields) && !startsWithID.MatchString(line):
		return errors.New("it does not begin with a mount ID: " +
			"remove a prompt or a heading, join a wrapped line, and give nothing but /proc/self/mountinfo")
	}
	return refusal
}
