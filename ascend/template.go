package ascend

import (
	"strconv"
	"strings"
)

// Template is the driver's name for a size of vNPU, such as "vir04_3c": 4 AI
// cores and 3 AI CPUs.
type Template string

// Cores is the number of AI cores, or 0 for a malformed name.
func (t Template) Cores() int {
	head, _, _ := strings.Cut(string(t), "_")
	digits, ok := strings.CutPrefix(head, "vir")
	cores, err := strconv.ParseUint(digits, 10, 8)
	if !ok || err != nil {
		return 0
	}
	return int(cores)
}

// suffix is the template as resource names spell it: "4c.3cpu".
func (t Template) suffix() string {
	parts := strings.Split(string(t), "_")
	parts[0] = strconv.Itoa(t.Cores()) + "c"
	for i := 1; i < len(parts); i++ {
		switch part := parts[i]; {
		case part == "nm":
			parts[i] = "ndvpp"
		case part == "m":
			parts[i] = "dvpp"
		case strings.HasSuffix(part, "c"):
			parts[i] += "pu"
		}
	}
	return strings.Join(parts, ".")
}
