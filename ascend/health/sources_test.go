package health

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/ascend"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestLayering(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, string(FaultCodes))
	s := NewSources(dir, nil)
	listing := func(level ascend.Level) string { return fmt.Sprintf(`{"%sCodes":["1"]}`, level) }
	write := func(text string) func() bool {
		return func() bool { must(t, os.WriteFile(path, []byte(text), 0o600)); return s.ReadFiles() }
	}
	remove := func() bool { must(t, os.Remove(path)); return s.ReadFiles() }
	key := func(text string) func() bool {
		return func() bool { return s.SetConfigMap(map[string]string{string(FaultCodes): text}) }
	}
	noKey := func() bool { return s.SetConfigMap(nil) }
	restart := func() bool { s = NewSources(dir, throughJSON(t, s.Saved())); return s.ReadFiles() }

	for _, step := range []struct {
		name    string
		do      func() bool
		changed bool
		origin  Origin
		level   ascend.Level
		problem string
	}{
		{"nothing", noKey, false, BuiltIn, ascend.NormalNPU, ""},
		{"a broken first file", write("{"), false, BuiltIn, ascend.NormalNPU, path},
		{"a file", write(listing(ascend.RestartNPU)), true, FromFile, ascend.RestartNPU, ""},
		{"an edit", write(listing(ascend.SeparateNPU)), true, FromFile, ascend.SeparateNPU, ""},
		{"a broken file", write("{}"), true, LastGood, ascend.SeparateNPU, path},
		{"a restart with it", restart, false, LastGood, ascend.SeparateNPU, path},
		{"no file", remove, false, LastGood, ascend.SeparateNPU, ""},
		{"a broken first key", key("x"), false, LastGood, ascend.SeparateNPU, "key faultCode.json"},
		{"a file under it", write(listing(ascend.RestartNPU)), true, FromFile, ascend.RestartNPU, "key faultCode.json"},
		{"a key", key(listing(ascend.SubHealthFault)), true, FromConfigMap, ascend.SubHealthFault, ""},
		{"the same key", key(listing(ascend.SubHealthFault)), false, FromConfigMap, ascend.SubHealthFault, ""},
		{"an edit under it", write(listing(ascend.SeparateNPU)), false, FromConfigMap, ascend.SubHealthFault, ""},
		{"a restart with no API server", restart, false, FromConfigMap, ascend.SubHealthFault, ""},
		{"a broken key", key(""), false, FromConfigMap, ascend.SubHealthFault, "it is empty"},
		{"no key", noKey, true, FromFile, ascend.SeparateNPU, ""},
		{"a key again", key(listing(ascend.RestartNPU)), true, FromConfigMap, ascend.RestartNPU, ""},
		{"no file under it", remove, false, FromConfigMap, ascend.RestartNPU, ""},
		{"neither", noKey, true, LastGood, ascend.RestartNPU, ""},
	} {
		equal(t, step.name+": changed", step.do(), step.changed)
		equal(t, step.name+": origin", s.Origin(FaultCodes), step.origin)
		equal(t, step.name+": level", s.Config().codes[1].level, step.level)
		equal(t, step.name+": has problems", len(s.Problems()) > 0, step.problem != "")
		mentions(t, s.Problems(), step.problem)
		equal(t, step.name+": another document", s.Origin(SwitchCodes), BuiltIn)
	}
}

func TestSwappedSymlinkIsNoticed(t *testing.T) {
	dir := t.TempDir()
	link := filepath.Join(dir, string(FaultCodes))
	s := NewSources(dir, nil)
	for _, code := range []ascend.FaultCode{1, 2} {
		target := filepath.Join(dir, code.String())
		must(t, os.WriteFile(target, fmt.Appendf(nil, `{"SeparateNPUCodes":["%s"]}`, code), 0o600))
		must(t, os.Chtimes(target, at(0), at(0)))
		must(t, os.Symlink(target, link+".new"))
		must(t, os.Rename(link+".new", link))
		s.ReadFiles()
		equal(t, "level", s.Config().codes[code].level, ascend.SeparateNPU)
	}
}

func TestUnreadableSourcesAreReported(t *testing.T) {
	dir := t.TempDir()
	must(t, syscall.Mkfifo(filepath.Join(dir, string(FaultCodes)), 0o600))
	huge := filepath.Join(dir, string(SwitchCodes))
	must(t, os.WriteFile(huge, nil, 0o600))
	must(t, os.Truncate(huge, maxDocument+1))
	s := NewSources(dir, SavedTables{Customization: {ConfigMap: true, Text: "{"}})
	mentions(t, s.Problems(), "faultCode.json is not used: it is not a regular file", "larger than the limit of 10 MiB", "the saved faultCustomization.json")
	equal(t, "saved", s.Saved(), SavedTables{})
}

func TestPollInterval(t *testing.T) {
	s := NewSources(t.TempDir(), nil)
	for text, want := range map[string]time.Duration{"30": 30, "3600\r\n": 3600, "\uFEFF60": 60, "29": 300, "1m": 300} {
		s.SetConfigMap(map[string]string{"PollInterval": text})
		interval, _ := PollInterval(map[string]string{"PollInterval": text})
		equal(t, text, interval, want*time.Second)
		equal(t, "problems", len(s.Problems()) > 0, want == 300)
	}
}
