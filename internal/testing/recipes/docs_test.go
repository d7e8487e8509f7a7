//go:build docs && linux

package recipes

import (
	"cmp"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

func TestDocsShowTheLayoutsThatAreRun(t *testing.T) {
	page, err := os.ReadFile("../../../docs/propagation.md")
	h.Must(t, err)
	for _, layout := range []string{hostDevLayout, dataDiskLayout, restagedLayout} {
		if !strings.Contains(string(page), "```sh\n"+layout+"```") {
			t.Errorf("propagation.md does not have:\n%s", layout)
		}
	}
}

func TestDocsHoldNoCodeThatIsNotRun(t *testing.T) {
	var rest string
	for _, file := range []string{"recipes_test.go", "recipes_mountutils_test.go"} {
		code, err := os.ReadFile(file)
		h.Must(t, err)
		_, afterImports, _ := strings.Cut(string(code), "\n)\n")
		rest += afterImports
	}
	pages, err := filepath.Glob("../../../docs/*.md")
	h.Must(t, err)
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

func TestDocsLinksLeadSomewhere(t *testing.T) {
	pages, err := filepath.Glob("../../../docs/*.md")
	h.Must(t, err)
	for _, page := range append(pages, "../../../README.md", "../../../CHANGELOG.md", "../../../CONTRIBUTING.md") {
		text, err := os.ReadFile(page)
		h.Must(t, err)
		for _, link := range regexp.MustCompile(`\]\(([^)#]*)#?([^)]*)\)`).FindAllStringSubmatch(string(text), -1) {
			target := filepath.Join(filepath.Dir(page), cmp.Or(link[1], filepath.Base(page)))
			if _, err := os.Stat(target); err != nil || link[2] != "" && !slices.Contains(anchors(t, target), link[2]) {
				t.Errorf("%s has a dead link: %s", page, link[0])
			}
		}
	}
}

// anchors returns the names by which links reach the headings of a page.
func anchors(t *testing.T, page string) (names []string) {
	text, err := os.ReadFile(page)
	h.Must(t, err)
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)$`).FindAllStringSubmatch(string(text), -1) {
		words := regexp.MustCompile(`[^a-z0-9 -]`).ReplaceAllString(strings.ToLower(heading[1]), "")
		names = append(names, strings.ReplaceAll(words, " ", "-"))
	}
	return names
}
