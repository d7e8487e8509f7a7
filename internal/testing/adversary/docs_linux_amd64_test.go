//go:build docs

package adversary_test

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

func TestDocsListExactlyTheWindows(t *testing.T) {
	page, err := os.ReadFile("../../../docs/guarantees.md")
	h.Must(t, err)
	_, section, _ := strings.Cut(string(page), "\n## Races that no system call can close\n")
	section, _, _ = strings.Cut(section, "\n## ")
	var listed, named []string
	for _, row := range regexp.MustCompile(`(?m)^\| \*\*(.+?)\*\* \|`).FindAllStringSubmatch(section, -1) {
		listed = append(listed, row[1])
	}
	for _, w := range windows {
		named = append(named, w.name)
	}
	if !slices.Equal(listed, named) {
		t.Errorf("the docs list %q, and the test allows %q", listed, named)
	}
}
