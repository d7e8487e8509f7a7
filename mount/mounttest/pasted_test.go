package mounttest_test

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"unicode/utf16"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount/mounttest"
)

const slashLine = "25 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"

func edited(old, with string) string { return strings.ReplaceAll(captured, old, with) }

func coloured(word string) string { return edited(word, "\x1b[01;31m\x1b[K"+word+"\x1b[m\x1b[K") }

func prefixed(prefix string) string { return prefix + strings.ReplaceAll(captured, "\n", "\n"+prefix) }

var mistakes = map[string]struct {
	text  string
	line  int
	cause string
}{
	"colour in a path":        {coloured("kubelet"), 4, "colour"},
	"colour in a tag":         {coloured("shared"), 1, "colour"},
	"colour in a type":        {coloured("cifs"), 5, "colour"},
	"colour in an ID":         {coloured("310"), 4, "colour"},
	"colour through cat -v":   {strings.ReplaceAll(coloured("pods"), "\x1b", "^["), 4, "colour"},
	"colour without its ESC":  {strings.ReplaceAll(coloured("pods"), "\x1b", ""), 4, "colour"},
	"colour from ripgrep":     {edited("pods", "\x1b[0m\x1b[1m\x1b[31mpods\x1b[0m"), 4, "colour"},
	"/proc/mounts":            {"\n//files/share /mnt cifs rw,pass=hunter2 0 0\n", 2, "like /proc/mounts, another format, which has no mount IDs; capture /proc/self/mountinfo"},
	"mount":                   {"//files/share on /my mnt type cifs (rw,pass=hunter2)", 1, "output of mount, another format"},
	"findmnt":                 {"TARGET  SOURCE    FSTYPE OPTIONS\n/       /dev/sda1 ext4   rw\n", 1, "findmnt, another format"},
	"findmnt -n":              {"/       /dev/sda1 ext4   rw,relatime\n", 1, "findmnt"},
	"findmnt through grep":    {"│ └─/dev/pts  devpts  devpts rw\n", 1, "findmnt"},
	"findmnt in ASCII":        {"| `-/dev/pts  devpts  devpts rw\n", 1, "findmnt"},
	"findmnt -J":              {"{\n   \"filesystems\": [\n", 1, "findmnt"},
	"typographic dash":        {edited(" - ", " – "), 1, "dash"},
	"df":                      {"Filesystem  1K-blocks  Used Available Use% Mounted on\n", 1, "df, another format"},
	"code fence":              {"```text\n" + captured + "```\n", 1, "code fence"},
	"prompt before":           {"root@node:~# cat /proc/1/mountinfo\n" + captured, 1, "prompt"},
	"prompt after":            {captured + "$ ", 8, "prompt"},
	"grep -n":                 {prefixed("12:"), 1, "before the mount ID"},
	"grep -H":                 {prefixed("/proc/1/mountinfo:"), 1, "before the mount ID"},
	"cat -n":                  {prefixed("     1\t"), 1, "before the mount ID"},
	"a number and a space":    {prefixed("1 "), 1, "before the mount ID"},
	"journal":                 {prefixed("Mar 03 10:15:01 node kubelet[812]: "), 1, "before the mount ID"},
	"kubectl logs":            {prefixed("2025-03-03T10:15:01.5Z "), 1, "before the mount ID"},
	"quotation":               {prefixed("> "), 1, "before the mount ID"},
	"wrapped in the path":     {edited("volumes/share", "volu\nmes/share"), 5, "wrapped"},
	"wrapped in the options":  {edited("pass=", "pa\nss="), 6, "wrapped"},
	"joined":                  {edited("hunter2\n", "hunter2 "), 5, "two entries"},
	"joined by JSON":          {edited("\n", `\n`), 1, "two entries"},
	"joined after a cut":      {edited("shared:1 - ext4 /dev/sda1 rw\n", ""), 1, "joined"},
	"tabs":                    {edited(" ", "\t"), 1, "tab"},
	"tab before the tag":      {edited(" shared:151", "\tshared:151"), 5, "tab"},
	"non-breaking spaces":     {edited(" ", "\u00a0"), 1, "non-breaking"},
	"one before the tag":      {edited(" shared:151", "\u00a0shared:151"), 5, "non-breaking"},
	"one after the path":      {edited("/pts rw", "/pts\u00a0rw"), 3, "non-breaking"},
	"expanded escape":         {edited(`\040`, " "), 4, "bare space"},
	"two spaces in a path":    {edited(`\040`, "  "), 4, "bare space"},
	"doubled spaces, and cut": {"25  1  8:1  /  /  rw  -  ext4  /dev/sda1\n", 1, "cut or wrapped"},
	"doubled, with a prefix":  {strings.ReplaceAll(prefixed("12:"), " ", "  "), 1, "before the mount ID"},
	"space in the source":     {edited("//files/share", "//files/my share"), 5, "bare space"},
	"doubled backslash":       {edited(`\040`, `\\040`), 4, "backslash"},
	"Markdown's backslash":    {edited("p1", `p\_1`), 4, "backslash"},
	"no options":              {edited("share rw shared", "share shared"), 5, "missing"},
	"UTF-16 without a mark":   {strings.Join(strings.Split(captured, ""), "\x00"), 1, "UTF-16"},
	"half a UTF-16 pair":      {"\xff\xfe\n\x00\x00\xd8\n\x00", 2, "UTF-16"},
	"escaped NUL":             {edited(`\040`, `\000`), 4, "NUL"},
	"one capture twice":       {captured + captured, 8, "on line 1 too"},
	"two namespaces":          {captured + "900 850 0:70 / / rw - overlay overlay rw\n", 8, "second tree at /, after that of line 1"},
	"negative ID":             {edited("311 25", "-311 25"), 5, "negative"},
	"negative parent":         {edited("311 25", "311 -25"), 5, "parent ID"},
	"ID with no successor":    {edited("311 25", "18446744073709551615 25"), 5, "mount ID"},
	"loop":                    {edited("312 25", "312 313"), 6, "loop"},
	"loop through /":          {edited("25 1 ", "25 27 "), 1, "loop"},
	"late root with the ID 0": {"5 9 0:5 / /a rw - tmpfs tmpfs rw\n0 1 8:1 / / rw - ext4 /dev/sda1 rw\n", 2, "mount ID 0"},
}

func TestMistakeIsNamedWithItsLine(t *testing.T) {
	for name, c := range mistakes {
		_, err := mounttest.Parse(strings.NewReader(c.text))
		text := fmt.Sprint(err)
		if !strings.Contains(text, fmt.Sprintf("line %d: ", c.line)) || !strings.Contains(text, c.cause) || strings.Contains(text, "hunter2") {
			t.Errorf("%s: got %v, want line %d and %q", name, err, c.line, c.cause)
		}
	}
}

func TestHarmlessChangesMakeNoDifference(t *testing.T) {
	want := parse(t, captured)
	for name, text := range map[string]string{
		"colour in the options":  coloured("nosuid"),
		"indented by a web page": prefixed("\u00a0\u00a0"),
		"a mark on each line":    prefixed("\ufeff"),
		"a tag of the future":    edited(" - ", " unbindable new_tag:x1 - "),
		"spaces in the options":  edited("pass=", `path=C:\Program Files\a - b;pass=`),
		"options made up":        edited("rw,nosuid", "defaults"),
		"long options":           edited("pass=", strings.Repeat("x", 100_000)),
	} {
		if got := parse(t, text); !slices.Equal(got, want) {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestDoubledSpacesMakeNoDifference(t *testing.T) {
	table := captured + "400 25 0:90 / /no-source rw - tmpfs  rw,size=1k\n"
	want := parse(t, table)
	if last := want[len(want)-1]; last.FSType != "tmpfs" || last.Source != "" {
		t.Fatalf("got %+v, want a tmpfs with an empty source", last)
	}
	texts := []string{strings.ReplaceAll(table, " ", "  "), strings.ReplaceAll(table, " ", "     ")}
	for i := range table {
		if table[i] == ' ' {
			texts = append(texts, table[:i]+" "+table[i:])
		}
	}
	for _, text := range texts {
		if got := parse(t, text); !slices.Equal(got, want) {
			t.Errorf("got %v for\n%s", got, text)
		}
	}
}

func TestOddNamesAreKept(t *testing.T) {
	for written, want := range map[string]string{
		"a\u00a0b": "a\u00a0b", "a\rb": "a\rb", "a\x1bb": "a\x1bb", "\xff": "\xff", "[1m]": "[1m]", "ro": "ro",
		`a\134x2db`: `a\x2db`, `a\x2db`: `a\x2db`, `a\134\134040`: `a\\040`, `a\040-\040b`: "a - b", `\033[31m`: "\x1b[31m",
	} {
		if got := parse(t, slashLine+"30 25 0:5 / /"+written+" rw - tmpfs tmpfs rw\n")[1].Path; got != "/"+want {
			t.Errorf("%q: got %q", written, got)
		}
	}
}

func TestOldKernelsNumberFromZero(t *testing.T) {
	fake, err := mounttest.Parse(strings.NewReader("0 0 0:1 / / rw - rootfs rootfs rw\n15 9 0:3 / /a rw - tmpfs tmpfs rw\n16 0 0:4 / /b rw - tmpfs tmpfs rw"))
	h.Must(t, err)
	if got := list(t, fake); len(got) != 3 || got[0].ID != 0 || got[1].ParentID != 9 {
		t.Errorf("got %v", got)
	}
}

func TestUTF16IsReadInAnyPieces(t *testing.T) {
	text := edited("secret", "sécret🔑")
	var encoded []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		encoded = append(encoded, byte(unit>>8), byte(unit))
	}
	fake, err := mounttest.Parse(iotest.OneByteReader(strings.NewReader(string(encoded))))
	h.Must(t, err)
	if got := list(t, fake); !slices.Equal(got, parse(t, text)) {
		t.Errorf("got %v", got)
	}
}

func TestFailedReadIsNotTakenForTheEnd(t *testing.T) {
	broken := errors.New("broken")
	for _, before := range []string{"", "2", slashLine, slashLine + "26 25", "\xff\xfe2\x00"} {
		_, err := mounttest.Parse(io.MultiReader(strings.NewReader(before), iotest.ErrReader(broken)))
		if !errors.Is(err, broken) {
			t.Errorf("after %q: got %v", before, err)
		}
	}
}

func TestEndlessInputIsRefused(t *testing.T) {
	for char, want := range map[endless]string{'\n': "line 1000001: the limit is 1000000 lines", '\r': "1000000 lines", 'x': "line 1: it reaches the limit of 4 MiB"} {
		if _, err := mounttest.Parse(char); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%q: got %v", char, err)
		}
	}
}
