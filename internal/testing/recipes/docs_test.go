//go:build docs

package recipes

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

func TestDocsHoldNoCodeThatIsNotRun(t *testing.T) {
	code, err := os.ReadFile("recipes_linux_test.go")
	h.Must(t, err)
	pages, err := filepath.Glob("../../../docs/*.md")
	h.Must(t, err)
	_, rest, _ := strings.Cut(string(code), "\n)\n")
	for _, page := range append(pages, "../../../README.md") {
		text, err := os.ReadFile(page)
		h.Must(t, err)
		for _, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(string(text), -1) {
			if !strings.Contains(rest, block[1]) {
				t.Errorf("%s has a recipe that is not tested:\n%s", page, block[1])
			}
			rest = strings.Replace(rest, block[1], "", 1)
		}
	}
	if rest = strings.TrimSpace(rest); rest != "" {
		t.Errorf("the docs do not have:\n%s", rest)
	}
}
