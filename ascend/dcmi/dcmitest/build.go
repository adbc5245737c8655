// Package dcmitest is a stand-in for the Ascend driver's C libraries. They
// export the real ABI and forward each call over a Unix socket to a simulated
// node, so a test can run the real binding, even in another process, and keep
// all the simulator's controls. The node outlives the processes that use it.
//
// It serves Berth's own tests, and its API may change in any release.
package dcmitest

import (
	"cmp"
	"embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// SocketEnv is the environment variable that gives the libraries the path of
// the socket. While nobody serves it, every call answers "not ready".
const SocketEnv = "DCMITEST_SOCKET"

//go:embed shim
var sources embed.FS

// Build compiles libdcmi.so and liblingqu-dcmi.so into dir, which it creates if
// need be and gives mode 0755. They need nothing but libc. cc is the compiler's
// command; if empty, $CC or else "cc". The symbols that match a pattern in omit,
// such as "dcmiv2_*", are left out, as an older driver would.
func Build(dir, cc string, omit ...string) error {
	if err := build(dir, cc, omit); err != nil {
		return fmt.Errorf("build the driver's stand-in: %w", err)
	}
	return nil
}

func build(dir, cc string, omit []string) error {
	work, err := os.MkdirTemp("", "dcmitest")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)
	if err := os.CopyFS(work, sources); err != nil {
		return err
	}
	compiler := strings.Fields(cmp.Or(strings.TrimSpace(cc), strings.TrimSpace(os.Getenv("CC")), "cc"))
	flags := slices.Concat(compiler[1:], []string{"-shared", "-fPIC", "-pthread", "-Wall"})
	if len(omit) > 0 {
		script := filepath.Join(work, "exports")
		if err := os.WriteFile(script, []byte("{ local: "+strings.Join(omit, "; ")+"; };"), 0o600); err != nil {
			return err
		}
		flags = append(flags, "-Xlinker", "--version-script="+script)
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	for source, name := range map[string]string{"dcmi.c": "libdcmi.so", "lingqu.c": "liblingqu-dcmi.so"} {
		library := filepath.Join(dir, name)
		cmd := exec.Command(compiler[0], append(flags, "-o", library, filepath.Join(work, "shim", source))...)
		if output, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", compiler[0], err, output)
		}
		// The binding refuses what a generous umask lets others write.
		if err := os.Chmod(library, 0o755); err != nil {
			return err
		}
	}
	return os.Chmod(dir, 0o755)
}
