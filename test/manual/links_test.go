package manual

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

var (
	codeBlock   = regexp.MustCompile("(?ms)^ *```.*?^ *```")
	heading     = regexp.MustCompile(`(?m)^#+ +(.*)$`)
	link        = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	notInAnchor = regexp.MustCompile(`[^\pL\pN_ -]`)
)

// prose is a page without its code blocks, or nothing if it cannot be read.
func prose(tree fs.FS, page string) string {
	text, _ := fs.ReadFile(tree, page)
	return codeBlock.ReplaceAllString(string(text), "")
}

func anchors(text string) (names []string) {
	for _, match := range heading.FindAllStringSubmatch(text, -1) {
		names = append(names, strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return names
}

// brokenLinks leaves out links to other hosts.
func brokenLinks(tree fs.FS, page string) (broken []string) {
	for _, match := range link.FindAllStringSubmatch(prose(tree, page), -1) {
		file, anchor, _ := strings.Cut(match[1], "#")
		if strings.Contains(file, "://") {
			continue
		}
		target := page
		if file != "" {
			target = path.Join(path.Dir(page), file)
		}
		if _, err := fs.Stat(tree, target); err != nil || anchor != "" && !slices.Contains(anchors(prose(tree, target)), anchor) {
			broken = append(broken, match[1])
		}
	}
	return broken
}

func TestLinksLeadSomewhereAndTheREADMELeadsToEveryPage(t *testing.T) {
	tree := os.DirFS("../..")
	top, _ := fs.Glob(tree, "*.md")
	docs, _ := fs.Glob(tree, "docs/*.md")
	if len(top) == 0 || len(docs) == 0 {
		t.Fatal("the pages were not found")
	}
	for _, page := range append(top, docs...) {
		if broken := brokenLinks(tree, page); broken != nil {
			t.Errorf("%s has the broken links %q", page, broken)
		}
	}
	for _, page := range docs {
		if !strings.Contains(prose(tree, "README.md"), "]("+page+")") {
			t.Errorf("README.md has no link to %s", page)
		}
	}
}

func TestBrokenLinksAreFound(t *testing.T) {
	tree := fstest.MapFS{
		"a.md":      {Data: []byte("# The `-x` flag\n```\n# Comment\n```\n")},
		"docs/b.md": {Data: []byte("# B\n[1](../a.md#the--x-flag) [2](#b) [3](a.md) [4](../a.md#comment) [5](#c)")},
	}
	if got, want := brokenLinks(tree, "docs/b.md"), []string{"a.md", "../a.md#comment", "#c"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
