package dpu

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/internal/jsonfile"
)

const (
	fileLimit = 1 // MiB
	// listLimit bounds the work that a file can cause in every period.
	listLimit = 256
)

type bus string

const (
	busUB   bus = "ub"
	busPCIe bus = "pcie"
)

// selection says which interfaces are DPUs. An empty list allows anything.
type selection struct {
	bus              bus
	vendors, devices []hardwareID
	names            []string
}

// hardwareID is a vendor or device ID, spelled as in sysfs: "0x10b5".
type hardwareID string

func parseHardwareID(text string) (hardwareID, error) {
	id, err := strconv.ParseUint(strings.TrimPrefix(strings.ToLower(strings.TrimSpace(text)), "0x"), 16, 32)
	if err != nil {
		return "", fmt.Errorf("%.40q is not a hexadecimal ID such as \"0x10b5\"", text)
	}
	return hardwareID(fmt.Sprintf("0x%04x", id)), nil
}

// parseName accepts what the kernel would accept as an interface's name.
func parseName(text string) (string, error) {
	name := strings.TrimSpace(text)
	forbidden := func(r rune) bool { return r == '/' || r == ':' || unicode.IsSpace(r) || !unicode.IsPrint(r) }
	if name == "" || name == "." || name == ".." || len(name) > 15 || strings.ContainsFunc(name, forbidden) {
		return "", fmt.Errorf("%.40q is not an interface name", text)
	}
	return name, nil
}

func parseList[T any](key string, texts []string, parse func(string) (T, error)) ([]T, error) {
	if len(texts) > listLimit {
		return nil, fmt.Errorf("%s has more than the limit of %d entries", key, listLimit)
	}
	values := make([]T, len(texts))
	for i, text := range texts {
		var err error
		if values[i], err = parse(text); err != nil {
			return nil, fmt.Errorf("%s: %w", key, err)
		}
	}
	return values, nil
}

func parseSelection(text []byte) (*selection, error) {
	var file struct {
		ConfigList []struct {
			BusType   string `json:"busType"`
			Selectors struct {
				Vendor    []string `json:"vendor"`
				DeviceIDs []string `json:"deviceIds"`
				Devices   []string `json:"devices"`
			} `json:"selectors"`
		} `json:"configList"`
	}
	if err := jsonfile.Unmarshal(text, &file); err != nil {
		return nil, err
	}
	if len(file.ConfigList) == 0 {
		return nil, errors.New("configList is missing or empty")
	}
	first := file.ConfigList[0]
	s := &selection{bus: bus(strings.ToLower(strings.TrimSpace(first.BusType)))}
	if s.bus != busUB && s.bus != busPCIe {
		return nil, fmt.Errorf("busType is %.40q, but must be either %q or %q", first.BusType, busUB, busPCIe)
	}
	var err error
	if s.vendors, err = parseList("vendor", first.Selectors.Vendor, parseHardwareID); err != nil {
		return nil, err
	}
	if s.devices, err = parseList("deviceIds", first.Selectors.DeviceIDs, parseHardwareID); err != nil {
		return nil, err
	}
	if s.names, err = parseList("devices", first.Selectors.Devices, parseName); err != nil {
		return nil, err
	}
	if len(s.vendors)+len(s.devices) == 0 {
		return nil, errors.New("selectors must list a vendor or deviceIds")
	}
	return s, nil
}

func (s *selection) selects(n nic) bool {
	return allows(s.vendors, n.vendor) && allows(s.devices, n.device) && allows(s.names, n.name)
}

func allows[T comparable](list []T, value T) bool {
	return len(list) == 0 || slices.Contains(list, value)
}

// position is a chip's place in its node. Physical IDs run on through a rack.
type position int32

func positionOf(chip ascend.Chip) position {
	switch chip.MainBoard {
	case 0x44:
		return position(chip.Physical % 16)
	case 0x46, 0x48:
		return position(chip.Physical % 4)
	}
	return position(chip.Physical % 8)
}

// mapping lists each chip's interfaces, best first.
type mapping map[position][]string

func parseMapping(text []byte) (*mapping, error) {
	var file struct {
		NPUNics []struct {
			NPUID    *position `json:"npuId"`
			NICNames []string  `json:"nicNames"`
		} `json:"npuNics"`
	}
	if err := jsonfile.Unmarshal(text, &file); err != nil {
		return nil, err
	}
	if len(file.NPUNics) == 0 {
		return nil, errors.New("npuNics is missing or empty")
	}
	m := mapping{}
	for i, entry := range file.NPUNics {
		if entry.NPUID == nil || *entry.NPUID < 0 {
			return nil, fmt.Errorf("entry %d of npuNics needs an npuId of 0 or more", i+1)
		}
		if _, twice := m[*entry.NPUID]; twice {
			return nil, fmt.Errorf("npuId %d is listed twice", *entry.NPUID)
		}
		names, err := parseList("nicNames", entry.NICNames, parseName)
		if err != nil {
			return nil, fmt.Errorf("npuId %d: %w", *entry.NPUID, err)
		}
		m[*entry.NPUID] = names
	}
	return &m, nil
}
