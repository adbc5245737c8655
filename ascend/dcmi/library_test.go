//go:build cgo

package dcmi_test

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/ascend/dcmi"
)

func mentions(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got %v, want an error with %q", err, part)
		}
	}
}

func TestOpenTakesTheFirstUsableLibrary(t *testing.T) {
	root := must(filepath.EvalSymlinks(tempDir(t)))
	given, broken := install(root+"/given"), install(root+"/broken")
	check(os.WriteFile(broken+"/libdcmi.so", []byte("no library"), 0o755))
	copied := install(root + "/usr/local/dcmi")
	equal(t, "path", must(dcmi.Open(root, broken)).Path(), copied+"/libdcmi.so")
	standard := install(root + "/usr/local/Ascend/driver/lib64/driver")
	equal(t, "path", must(dcmi.Open(root)).Path(), standard+"/libdcmi.so")
	equal(t, "path", must(dcmi.Open(root, "", root+"/absent", given)).Path(), given+"/libdcmi.so")
}

func TestOpenListsThePathsTried(t *testing.T) {
	root := tempDir(t)
	d, err := dcmi.Open(root, root+"/given")
	if err == nil {
		t.Skipf("the loader knows %s", d.Path())
	}
	mentions(t, err, root+"/given/libdcmi.so (not found)", root+"/usr/local/Ascend/driver/lib64/driver/libdcmi.so",
		root+"/usr/local/dcmi/libdcmi.so", "the loader's own search")
}

func TestOpenRefusesALibraryThatOthersCouldChange(t *testing.T) {
	for name, spoil := range map[string]func(t *testing.T, dir string) (culprit string){
		"writable file":   func(_ *testing.T, dir string) string { check(os.Chmod(dir+"/libdcmi.so", 0o757)); return dir },
		"writable folder": func(_ *testing.T, dir string) string { check(os.Chmod(dir, 0o775)); return dir },
		"writable ancestor": func(_ *testing.T, dir string) string {
			check(os.Chmod(filepath.Dir(dir), 0o777))
			return filepath.Dir(dir) + " "
		},
		"link into a writable folder": func(_ *testing.T, dir string) string {
			check(os.Chmod(install(dir+"/open"), 0o777))
			check(os.Remove(dir + "/libdcmi.so"))
			check(os.Symlink("open/libdcmi.so", dir+"/libdcmi.so"))
			return dir + "/open "
		},
		"foreign owner": func(t *testing.T, dir string) string {
			if err := os.Chown(dir+"/libdcmi.so", 4321, -1); err != nil {
				t.Skip(err)
			}
			return dir + "/libdcmi.so belongs to user 4321"
		},
	} {
		t.Run(name, func(t *testing.T) {
			root := must(filepath.EvalSymlinks(tempDir(t)))
			dir := install(root + "/a/b")
			culprit := spoil(t, dir)
			_, err := dcmi.Open(root, dir)
			mentions(t, err, "not trusted: "+culprit)
			if err != nil && strings.Contains(err.Error(), "loader") {
				t.Errorf("the loader was asked too: %v", err)
			}
		})
	}
}

func TestOpenAcceptsAStickyAncestor(t *testing.T) {
	root := tempDir(t)
	dir := install(root + "/sticky/lib")
	check(os.Chmod(root+"/sticky", 0o777|os.ModeSticky))
	is(t, "Open", errOf(dcmi.Open(root, dir)), nil)
}

func TestOpenFindsTheLibrarysDependencies(t *testing.T) {
	root := tempDir(t)
	lib64, needed := root+"/usr/local/Ascend/driver/lib64", "lib"+filepath.Base(root)+".so"
	compile := func(output, source string, flags ...string) {
		check(os.MkdirAll(filepath.Dir(output), 0o755))
		cc := strings.Fields(cmp.Or(os.Getenv("CC"), "cc"))
		cmd := exec.Command(cc[0], append(append(cc[1:], "-shared", "-fPIC", "-o", output, "-xc", "-", "-xnone"), flags...)...)
		cmd.Stdin, cmd.Stderr = strings.NewReader(source), os.Stderr
		check(cmd.Run())
		check(os.Chmod(output, 0o755))
	}
	compile(root+"/"+needed, "int helper(void) { return 0; }", "-Wl,-soname,"+needed)
	compile(lib64+"/driver/libdcmi.so", "int helper(void); int dcmi_init(void) { return helper(); }", root+"/"+needed)
	mentions(t, errOf(dcmi.Open(root)), "cannot load "+needed)

	check(os.Mkdir(lib64+"/common", 0o755))
	check(os.Rename(root+"/"+needed, lib64+"/common/"+needed))
	is(t, "Init", must(dcmi.Open(root)).Init(), nil)
}
