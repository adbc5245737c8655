package cdi_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	oci "github.com/opencontainers/runtime-spec/specs-go"
	runtime "tags.cncf.io/container-device-interface/pkg/cdi"
	"tags.cncf.io/container-device-interface/pkg/parser"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/cdi"
)

const kind = "example.com/accel"

type devices = map[cdi.DeviceName]cdi.Edits

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, dir string) *cdi.File {
	t.Helper()
	f, err := cdi.NewFile(dir, kind)
	check(t, err)
	return f
}

func write(t *testing.T, f *cdi.File, spec cdi.Spec, wantChange bool) {
	t.Helper()
	changed, err := f.Write(spec)
	check(t, err)
	if changed != wantChange {
		t.Fatalf("changed is %v", changed)
	}
}

func node(path string) cdi.Edits {
	return cdi.Edits{DeviceNodes: []framework.DeviceNode{{HostPath: path}}}
}

func full() cdi.Spec {
	return cdi.Spec{
		Common: cdi.Edits{
			Env:         map[string]string{"B": "x=\"y\"\n", "A": ""},
			DeviceNodes: []framework.DeviceNode{{HostPath: "/dev/null"}},
			Mounts:      []framework.Mount{{HostPath: "/opt/lib", ReadOnly: true}, {HostPath: "/var/q", ContainerPath: "/run/q"}},
			GIDs:        []uint32{1000},
		},
		Devices: devices{
			"0": {DeviceNodes: []framework.DeviceNode{{HostPath: "/dev/zero", ContainerPath: "/dev/accel0", Permissions: "r"}}},
			"1": node("/dev/full"),
		},
	}
}

// load reads the folder as a container runtime does.
func load(t *testing.T, f *cdi.File) *runtime.Cache {
	t.Helper()
	cache, err := runtime.NewCache(runtime.WithSpecDirs(filepath.Dir(f.Path())), runtime.WithAutoRefresh(false))
	check(t, err)
	check(t, cache.Refresh())
	return cache
}

func expect(t *testing.T, f *cdi.File, names ...cdi.DeviceName) {
	t.Helper()
	var want []string
	for _, name := range names {
		want = append(want, string(cdi.Name(kind, name)))
	}
	if got := load(t, f).ListDevices(); !slices.Equal(got, want) {
		t.Fatalf("the runtime sees %v, want %v", got, want)
	}
}

func read(t *testing.T, f *cdi.File) string {
	t.Helper()
	data, err := os.ReadFile(f.Path())
	check(t, err)
	return string(data)
}

func TestRuntimeInjectsDevicesIntoNonRootContainer(t *testing.T) {
	f := open(t, filepath.Join(t.TempDir(), "not", "yet"))
	write(t, f, full(), true)

	container := &oci.Spec{Process: &oci.Process{User: oci.User{UID: 4000, GID: 4000}}}
	_, err := load(t, f).InjectDevices(container, string(cdi.Name(kind, "0")))
	check(t, err)

	got := []string{fmt.Sprintf("%q %v", container.Process.Env, container.Process.User.AdditionalGids)}
	for _, d := range container.Linux.Devices {
		got = append(got, fmt.Sprintf("%s %d:%d of %d", d.Path, d.Major, d.Minor, *d.UID))
	}
	for _, rule := range container.Linux.Resources.Devices {
		got = append(got, fmt.Sprintf("%v %d:%d %s", rule.Allow, *rule.Major, *rule.Minor, rule.Access))
	}
	for _, m := range container.Mounts {
		got = append(got, fmt.Sprint(m.Source, " ", m.Destination, " ", m.Options))
	}
	if diff := cmp.Diff([]string{
		`["A=" "B=x=\"y\"\n"] [1000]`,
		"/dev/null 1:3 of 4000", "/dev/accel0 1:5 of 4000",
		"true 1:3 rw", "true 1:5 r",
		"/opt/lib /opt/lib [rbind rprivate nosuid ro]", "/var/q /run/q [rbind rprivate nosuid rw]",
	}, got); diff != "" {
		t.Error(diff)
	}
}

func TestVersionIsTheLowestThatTheContentAllows(t *testing.T) {
	for _, c := range []struct {
		want    string
		devices devices
	}{
		{"0.3.0", devices{"a": {DeviceNodes: node("/dev/null").DeviceNodes, Mounts: full().Common.Mounts}}},
		{"0.5.0", devices{"0": node("/dev/null")}},
		{"0.5.0", devices{"a": full().Devices["0"]}},
		{"0.7.0", devices{"a": {GIDs: []uint32{5}}}},
	} {
		f := open(t, t.TempDir())
		write(t, f, cdi.Spec{Devices: c.devices}, true)
		spec, err := runtime.ReadSpec(f.Path(), 0)
		check(t, err)
		if spec.Version != c.want {
			t.Errorf("%v: version %s, want %s", c.devices, spec.Version, c.want)
		}
	}
}

func TestUnchangedFileIsNotTouched(t *testing.T) {
	dir := t.TempDir()
	f := open(t, dir)
	write(t, f, full(), true)
	before, err := os.Stat(f.Path())
	check(t, err)
	write(t, f, full(), false)
	write(t, open(t, dir), full(), false)
	write(t, open(t, dir), cdi.Spec{}, false)
	after, err := os.Stat(f.Path())
	check(t, err)
	if !os.SameFile(before, after) || !before.ModTime().Equal(after.ModTime()) {
		t.Error("the file was rewritten")
	}
}

func TestDevicesAreKeptUntilDropped(t *testing.T) {
	dir := t.TempDir()
	write(t, open(t, dir), full(), true)

	restarted := open(t, dir)
	spec := cdi.Spec{Devices: devices{"1": node("/dev/null"), "2": node("/dev/null")}}
	write(t, restarted, spec, true)
	expect(t, restarted, "0", "1", "2")
	if strings.Contains(read(t, restarted), "/dev/full") {
		t.Error("device 1 was not replaced")
	}

	spec.Drop = func(cdi.DeviceName) bool { return false }
	write(t, restarted, spec, false)
	spec.Drop = func(cdi.DeviceName) bool { return true }
	write(t, restarted, spec, true)
	expect(t, restarted, "1", "2")

	write(t, restarted, cdi.Spec{Drop: spec.Drop}, true)
	write(t, restarted, cdi.Spec{}, false)
	expect(t, restarted)
}

func TestLostFileIsRestoredWithKeptDevices(t *testing.T) {
	for name, damage := range map[string]func(path string) error{
		"deleted":        os.Remove,
		"folder deleted": func(path string) error { return os.RemoveAll(filepath.Dir(path)) },
		"cut short":      func(path string) error { return os.Truncate(path, 40) },
		"emptied":        func(path string) error { return os.Truncate(path, 0) },
	} {
		t.Run(name, func(t *testing.T) {
			f, spec := open(t, t.TempDir()), full()
			write(t, f, spec, true)
			want := read(t, f)
			spec.Common.GIDs[0] = 7 // The File has its own copy.
			check(t, damage(f.Path()))
			write(t, f, cdi.Spec{}, true)
			if diff := cmp.Diff(want, read(t, f)); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestOnlySoundEntriesOfAnEarlierRunAreKept(t *testing.T) {
	for old, want := range map[string][]cdi.DeviceName{
		`{"kind": "exam`: {"new"},
		`{"kind": "example.com/accel", "devices": [
			{"name": "good", "containerEdits": {"env": ["A=1"]}},
			{"name": "bad name", "containerEdits": {"env": ["A=1"]}},
			{"name": "null", "containerEdits": {"deviceNodes": [null], "mounts": [null]}},
			{"name": "empty"}]}`: {"good", "new"},
	} {
		f := open(t, t.TempDir())
		check(t, os.WriteFile(f.Path(), []byte(old), 0o644))
		check(t, os.WriteFile(f.Path()+".tmp", []byte("left by a crash"), 0o644))
		write(t, f, cdi.Spec{Devices: devices{"new": node("/dev/null")}}, true)
		expect(t, f, want...)
		if left, _ := os.ReadDir(filepath.Dir(f.Path())); len(left) != 1 {
			t.Errorf("the folder holds %v", left)
		}
	}
}

func TestBadSpecIsRefusedAndChangesNothing(t *testing.T) {
	f := open(t, t.TempDir())
	write(t, f, full(), true)
	for cause, edits := range map[string]cdi.Edits{
		"no edits":       {},
		`"dev/null"`:     node("dev/null"),
		`"lib"`:          {Mounts: []framework.Mount{{HostPath: "/lib", ContainerPath: "lib"}}},
		`"rx"`:           {DeviceNodes: []framework.DeviceNode{{HostPath: "/dev/null", Permissions: "rx"}}},
		`variable "A=B"`: {Env: map[string]string{"A=B": "c"}},
		`variable "A"`:   {Env: map[string]string{"A": "\xff"}},
	} {
		spec := cdi.Spec{Devices: devices{"fine": node("/dev/null"), "x": edits}, Drop: func(cdi.DeviceName) bool { return true }}
		if _, err := f.Write(spec); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want an error that names %s", err, cause)
		}
	}
	if _, err := f.Write(cdi.Spec{Common: node(""), Devices: full().Devices}); err == nil {
		t.Error("bad common edits were accepted")
	}
	write(t, f, cdi.Spec{}, false)
	expect(t, f, "0", "1")
}

func TestFailedWriteLeavesTheOldFile(t *testing.T) {
	f := open(t, t.TempDir())
	write(t, f, full(), true)
	check(t, os.MkdirAll(filepath.Join(f.Path()+".tmp", "in the way"), 0o755))
	more := cdi.Spec{Devices: devices{"2": node("/dev/null")}}
	if changed, err := f.Write(more); changed || err == nil {
		t.Fatalf("got %v, %v", changed, err)
	}
	expect(t, f, "0", "1")
	check(t, os.RemoveAll(f.Path()+".tmp"))
	write(t, f, more, true)
	expect(t, f, "0", "1", "2")
}

func TestNamesAreJudgedAsTheRuntimeJudgesThem(t *testing.T) {
	for _, s := range []string{"", "a", "0", "0a", "a0", "a.b", "a_b-c", "a:b", "a-", "_a", "a b", "a=b", "a/b", "..", "aéb", "a\n"} {
		for _, k := range []string{s + "/class", "vendor/" + s} {
			_, err := cdi.NewFile(t.TempDir(), cdi.Kind(k))
			if want := parser.IsQualifiedName(k + "=x"); (err == nil) != want {
				t.Errorf("kind %q: got %v, but valid is %v", k, err, want)
			}
		}
		_, err := open(t, t.TempDir()).Write(cdi.Spec{Devices: devices{cdi.DeviceName(s): node("/dev/null")}})
		if want := parser.ValidateDeviceName(s); (err == nil) != (want == nil) {
			t.Errorf("device %q: got %v, want %v", s, err, want)
		}
	}
}

func TestRuntimeNeverSeesAPartialFile(t *testing.T) {
	f := open(t, t.TempDir())
	write(t, f, full(), true)
	var writers sync.WaitGroup
	for i := range 30 {
		writers.Go(func() {
			if _, err := f.Write(cdi.Spec{Devices: devices{cdi.DeviceName(fmt.Sprint("d", i)): node("/dev/null")}}); err != nil {
				t.Error(err)
			}
		})
	}
	done := make(chan struct{})
	go func() { writers.Wait(); close(done) }()
	for writing := true; writing; {
		select {
		case <-done:
			writing = false
		default:
		}
		if _, err := runtime.ReadSpec(f.Path(), 0); err != nil {
			t.Error(err)
		}
	}
	if got := load(t, f).ListDevices(); len(got) != 32 {
		t.Errorf("concurrent writes left %v", got)
	}
}
