package health

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/ascend"
)

const wantStrings = "a list of quoted codes"

// ParseCode reads a fault code of up to nine hex digits, in either case, with
// or without 0x and outer spaces.
func ParseCode(text string) (ascend.FaultCode, error) {
	code, _, err := parseCode(text)
	return code, err
}

func parseCode(text string) (code ascend.FaultCode, spelling string, err error) {
	spelling = strings.TrimPrefix(strings.ToUpper(strings.TrimSpace(text)), "0X")
	number, err := strconv.ParseUint(spelling, 16, 64)
	if err != nil || number == 0 || len(spelling) > 9 {
		return 0, "", fmt.Errorf("%.60q is not a fault code of up to 9 hex digits", text)
	}
	return ascend.FaultCode(number), spelling, nil
}

// lists reads an object of string lists. add takes an entry and gives its clean
// spelling, or the reason for skipping it. The result is the compact document.
func (p *parser) lists(data []byte, keys []string, add func(key, entry string) (string, error)) (string, error) {
	values, err := p.root(data, keys...)
	if err != nil {
		return "", err
	}
	clean := map[string][]string{}
	skipped := false
	for _, key := range keys {
		var entries []string
		if err := field("", values, key, wantStrings, &entries); err != nil {
			return "", err
		}
		added := map[string]bool{}
		for _, entry := range entries {
			if spelling, err := add(key, entry); err != nil {
				p.warn("%s: entry skipped: %v", key, err)
				skipped = true
			} else if !added[spelling] {
				clean[key], added[spelling] = append(clean[key], spelling), true
			}
		}
	}
	if len(clean) == 0 {
		if skipped {
			return "", errors.New("none of its entries is valid")
		}
		clean[keys[0]] = []string{}
	}
	text, err := json.Marshal(clean)
	return string(text), err
}

func (p *parser) faultCodes(data []byte) (t table, err error) {
	levels := map[string]ascend.Level{
		"NotHandleFaultCodes":        ascend.NotHandleFault,
		"SubHealthFaultCodes":        ascend.SubHealthFault,
		"RestartRequestCodes":        ascend.RestartRequest,
		"RestartBusinessCodes":       ascend.RestartBusiness,
		"FreeRestartNPUCodes":        ascend.FreeRestartNPU,
		"RestartNPUCodes":            ascend.RestartNPU,
		"PreSeparateNPUCodes":        ascend.PreSeparateNPU,
		"SeparateNPUCodes":           ascend.SeparateNPU,
		"NotHandleFaultNetworkCodes": ascend.NotHandleFault,
		"SubHealthFaultNetworkCodes": ascend.SubHealthFault,
		"PreSeparateNPUNetworkCodes": ascend.PreSeparateNPU,
		"SeparateNPUNetworkCodes":    ascend.SeparateNPU,
	}
	t.codes = map[ascend.FaultCode]listing{}
	t.text, err = p.lists(data, slices.Sorted(maps.Keys(levels)), func(key, entry string) (string, error) {
		code, spelling, err := parseCode(entry)
		level := levels[key]
		switch {
		case err != nil:
			return "", err
		case strings.Contains(key, "Network") && !isNetwork(code):
			return "", fmt.Errorf("%s is not a network code", spelling)
		case code == ascend.CodeLinkDown && key == "SubHealthFaultCodes":
			return "", fmt.Errorf("%s belongs under SubHealthFaultNetworkCodes", spelling)
		case isNetwork(code) && level >= ascend.RestartRequest && level <= ascend.RestartNPU:
			p.warn("%s: %s is a network code, so it counts as NotHandleFault", key, spelling)
			level = ascend.NotHandleFault
		}
		if level > t.codes[code].level {
			t.codes[code] = listing{level, spelling}
		}
		return spelling, nil
	})
	return t, err
}

func (p *parser) switchCodes(data []byte) (t table, err error) {
	levels := map[string]SwitchLevel{
		"NotHandleFaultCodes":      SwitchNotHandle,
		"SubHealthFaultCodes":      SwitchSubHealth,
		"RestartRequestFaultCodes": SwitchRestartRequest,
		"PreSeparateFaultCodes":    SwitchPreSeparate,
		"ResetFaultCodes":          SwitchSeparate,
		"SeparateFaultCodes":       SwitchSeparate,
	}
	t.switches = map[string]SwitchLevel{}
	t.text, err = p.lists(data, slices.Sorted(maps.Keys(levels)), func(key, entry string) (string, error) {
		code, ok := parseSwitchCode(entry)
		if !ok {
			return "", fmt.Errorf("%.60q is not a switch code such as [0x08520003,na,L2,na]", entry)
		}
		t.switches[code] = max(t.switches[code], levels[key])
		return code, nil
	})
	return t, err
}

// parseSwitchCode gives an entry in the spelling that is published.
func parseSwitchCode(entry string) (string, bool) {
	inner, opened := strings.CutPrefix(strings.ToLower(strings.TrimSpace(entry)), "[")
	inner, closed := strings.CutSuffix(inner, "]")
	parts := strings.SplitN(inner, ",", 5)
	if !opened || !closed || len(parts) != 4 {
		return "", false
	}
	for i := range parts {
		parts[i] = strings.TrimSpace(parts[i])
	}
	eventType, err := strconv.ParseUint(strings.TrimPrefix(parts[0], "0x"), 16, 32)
	subtype := uint64(noSubtype)
	if err == nil && parts[1] != "na" {
		subtype, err = strconv.ParseUint(parts[1], 10, 32)
	}
	peer, ok := map[string]string{"cpu": "cpu", "npu": "npu", "l2": "L2", "na": "na"}[parts[2]]
	return switchCode(uint32(eventType), uint32(subtype), peer), err == nil && ok && parts[3] == "na"
}
