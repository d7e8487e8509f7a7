//go:build docs

package readable

import (
	"bytes"
	"os"
	"regexp"
	"strconv"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

func TestDocsGiveTheLengthsOfTheFilesToAudit(t *testing.T) {
	page, err := os.ReadFile("../../../docs/architecture.md")
	h.Must(t, err)
	rows := regexp.MustCompile("(?m)^\\| `(\\S+\\.go)` \\| (\\d+) \\|").FindAllStringSubmatch(string(page), -1)
	if len(rows) == 0 {
		t.Fatal("the page lists no files")
	}
	for _, row := range rows {
		code, err := os.ReadFile("../../../" + row[1])
		h.Must(t, err)
		given, _ := strconv.Atoi(row[2])
		// The slack saves a change of the page for every small change of the code.
		if lines := bytes.Count(code, []byte("\n")); lines < given*4/5 || lines > given*6/5 {
			t.Errorf("%s has %d lines, and the page says %d", row[1], lines, given)
		}
	}
}
