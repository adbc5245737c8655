package linkscore_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

func TestBinaryStartsWithEagerBindingAndStillReachesNVML(t *testing.T) {
	run := func(t *testing.T, env, name string, args ...string) string {
		t.Helper()
		cmd := exec.CommandContext(t.Context(), name, args...)
		cmd.Env = append(os.Environ(), "LD_BIND_NOW="+env)
		out, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("%s: %v\n%s", cmd, err, out)
		}
		return string(out)
	}
	library := filepath.Join(t.TempDir(), "libnvml.so")
	run(t, "", "cc", "-shared", "-fPIC", "-o", library, "testdata/nvml.c")

	for _, c := range []struct{ name, ldflags, bindNow string }{
		{"LD_BIND_NOW", "-s", "1"},
		{"linked with -z now", "-s -extldflags=-Wl,-z,now", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			binary := filepath.Join(t.TempDir(), "user")
			run(t, "", "go", "build", "-buildvcs=false", "-ldflags", c.ldflags, "-o", binary, "./testdata/user")
			if got, want := run(t, c.bindNow, binary), "[b c]\n"; got != want {
				t.Errorf("without NVML: got %q, want %q", got, want)
			}
			if got, want := run(t, c.bindNow, binary, library), "[b c]\nfine\n5 fine\n"; got != want {
				t.Errorf("with NVML: got %q, want %q", got, want)
			}
		})
	}
}
