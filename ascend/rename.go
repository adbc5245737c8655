package ascend

import (
	"encoding/json"
	"fmt"
	"io"
	"regexp"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxRenameFile = 1 << 20

// renaming is one entry of deviceNameCustomization.json.
type renaming struct {
	ResourceType         string
	DevicePublicType     string
	DevicePublicNamePre  string
	PodConfigurationName string
}

// Customised applies the contents of MindCluster's deviceNameCustomization.json.
// Blank entries, as in the template that it ships, are skipped. One bad entry
// voids the file: n is then returned unchanged, with an error that names it.
func (n Names) Customised(file io.Reader) (Names, error) {
	text, err := io.ReadAll(transform.NewReader(io.LimitReader(file, maxRenameFile+1), unicode.BOMOverride(transform.Nop)))
	if err != nil {
		return n, err
	}
	if len(text) > maxRenameFile {
		return n, fmt.Errorf("it is larger than %d bytes", maxRenameFile)
	}
	var entries []renaming
	if err := json.Unmarshal(text, &entries); err != nil {
		return n, fmt.Errorf("it is not a JSON array of objects: %w", err)
	}
	custom := n
	for i, entry := range entries {
		if entry == (renaming{}) {
			continue
		}
		if err := entry.check(); err != nil {
			return n, fmt.Errorf("entry %d: %w", i+1, err)
		}
		if entry.ResourceType != n.Type {
			continue
		}
		custom.Resource, custom.Prefix = Resource(entry.DevicePublicType), entry.DevicePublicNamePre
		if entry.PodConfigurationName != "" && n.family.Traits().Is910 {
			custom.PodConfiguration = entry.PodConfigurationName
		}
	}
	return custom, nil
}

// check trims the fields and holds them to MindCluster's rules, except that a
// resource may have a dash, as Huawei Cloud's "huawei.com/ascend-1980" does.
func (r *renaming) check() error {
	for _, field := range []struct {
		name, pattern string
		value         *string
	}{
		{"ResourceType", `^Ascend(910|310|310P)$`, &r.ResourceType},
		{"DevicePublicType", `^[a-zA-Z][a-zA-Z0-9./-]{8,30}[a-zA-Z0-9]$`, &r.DevicePublicType},
		{"DevicePublicType", `^[a-z0-9.-]+/[a-zA-Z0-9][^/]*$`, &r.DevicePublicType},
		{"DevicePublicNamePre", `^[a-zA-Z][a-zA-Z0-9-]{1,15}$`, &r.DevicePublicNamePre},
		{"PodConfigurationName", `^([a-zA-Z][a-zA-Z0-9./-]{8,61}[a-zA-Z0-9])?$`, &r.PodConfigurationName},
	} {
		*field.value = strings.TrimSpace(*field.value)
		if !regexp.MustCompile(field.pattern).MatchString(*field.value) {
			return fmt.Errorf("%s is %.64q, which does not match %s", field.name, *field.value, field.pattern)
		}
	}
	return nil
}
