package compat

import (
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// promised reports whether outsiders may rely on a package of the module.
func promised(path, name string) bool {
	path, ours := strings.CutPrefix(path, module)
	return ours && name != "main" && !slices.Contains(strings.Split(path, "/"), "internal") &&
		!strings.HasPrefix(path, "test/") && path != "ascend/dcmi/dcmitest" && path != "ascend/a5/a5test"
}

func TestExportedAPIStaysCompatible(t *testing.T) {
	list := exec.CommandContext(t.Context(), "go", "list", "-export", "-deps", "-f", "{{.ImportPath}}\t{{.Name}}\t{{.Export}}\t{{.Dir}}", "./...")
	list.Dir, list.Stderr, list.Env = root, t.Output(), append(os.Environ(), "CGO_ENABLED=1")
	output, err := list.Output()
	if err != nil {
		t.Fatalf("compiling the module: %v", err)
	}
	var paths []string
	exports := map[string]string{}
	for line := range strings.Lines(string(output)) {
		fields := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		path, name, export, dir := fields[0], fields[1], fields[2], fields[3]
		if exports[path] = export; export != "" && promised(path, name) {
			paths = append(paths, path)
			_, _ = os.ReadDir(dir) // go test then knows that a change there outdates a cached result.
		}
	}
	compiled := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	var packages []*types.Package
	for _, path := range paths {
		pkg, err := compiled.Import(path)
		if err != nil {
			t.Fatal(err)
		}
		packages = append(packages, pkg)
	}
	hold(t, "testdata/api.txt", describe(packages...))
}

func describeSource(t *testing.T, source string) []string {
	t.Helper()
	positions := token.NewFileSet()
	file, err := parser.ParseFile(positions, "p.go", source, 0)
	if err != nil {
		t.Fatal(err)
	}
	pkg, err := new(types.Config).Check(module+"p", positions, []*ast.File{file}, nil)
	if err != nil {
		t.Fatal(err)
	}
	return describe(pkg)
}

func TestOnlyBreakingChangesLoseALine(t *testing.T) {
	const source = `package p
		const Limit = 1
		func Open(name string, each func(id int)) *hidden { return nil }
		func Gone() {}
		type hidden struct{ Private int }
		type Config struct{ Size int }
		func (Config) Check() {}
		type Base interface{ Close() }
		type Strategy interface{ Base; Watch() }
		type Sealed interface{ seal() }`
	for name, change := range map[string]struct{ from, to, lost string }{
		"a removal":            {"func Gone() {}", "", "func Gone()"},
		"a changed signature":  {"name string", "name []byte", "func Open(string, func(int)) *hidden"},
		"an interface method":  {"Watch()", "Watch(); Stop()", "type Strategy interface { Close, Watch }"},
		"an embedded method":   {"Close()", "Close(); Stop()", "type Strategy interface { Close, Watch }"},
		"a sealing method":     {"Watch()", "Watch(); seal()", "type Strategy interface { Close, Watch }"},
		"a constant's value":   {"= 1", "= 2", "const Limit untyped int = 1"},
		"a field's type":       {"Size int", "Size uint", "type Config struct, Size int"},
		"an incomparable type": {"Size int", "Size int; list []int", "type Config struct, comparable"},
		"a pointer receiver":   {"(Config)", "(*Config)", "method (Config) Check()"},

		"a new function":              {"func Gone() {}", "func Gone() {}; func New() {}", ""},
		"a private type's field":      {"Private", "Renamed", ""},
		"a new field":                 {"Size int", "Size, More int", ""},
		"renamed parameters":          {"each func(id int)", "f func(n int)", ""},
		"a sealed interface's method": {"{ seal() }", "{ seal(); More() }", ""},
	} {
		t.Run(name, func(t *testing.T) {
			lost := missing(describeSource(t, source), describeSource(t, strings.Replace(source, change.from, change.to, 1)))
			if change.lost == "" && len(lost) > 0 || change.lost != "" && !slices.Contains(lost, "pkg p, "+change.lost) {
				t.Errorf("the lines %q are lost, want %q", lost, change.lost)
			}
		})
	}
}
