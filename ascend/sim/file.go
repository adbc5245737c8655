package sim

import (
	"errors"
	"fmt"
	"regexp"
	"slices"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/internal/jsonfile"
)

const maxFileMiB = 4

func load(path string) (Profile, error) {
	file := jsonfile.File[Profile]{Path: path, Limit: maxFileMiB, Parse: func(text []byte) (*Profile, error) {
		p := new(Profile)
		if err := jsonfile.Unmarshal(text, p); err != nil {
			return nil, err
		}
		return p, p.check()
	}}
	p, err := file.Load()
	if err != nil {
		return Profile{}, err
	}
	return *p, nil
}

// check refuses what the binding would never pass on from a driver.
func (p *Profile) check() error {
	if len(p.Chips) < 1 || len(p.Chips) > 256 {
		return fmt.Errorf("it has %d chips, but must have 1 to 256", len(p.Chips))
	}
	if p.BootPolls < 0 {
		return errors.New("BootPolls must not be negative")
	}
	die, pci := regexp.MustCompile(`^([0-9A-F]{8}(-[0-9A-F]{8}){4})?$`), regexp.MustCompile(`^([0-9a-f:]+\.[0-9a-f]+)?$`)
	for i, c := range p.Chips {
		for _, rule := range []struct {
			broken bool
			text   string
		}{
			{uint32(c.Physical) > 255 || uint32(c.Logic) > 255, "Physical and Logic must be 0 to 255"},
			{c.Card < 0 || uint32(c.Slot) > 3, "Card must not be negative, and Slot must be 0 to 3"},
			{uint(c.Cores) > 1024, "Cores must be 0 to 1024"},
			{!die.MatchString(string(c.Die)), "Die must be five groups of eight upper-case hex digits"},
			{!pci.MatchString(string(c.PCI)), `PCI must be an address such as "0000:c1:00.0"`},
			{len(c.CPUs) > 4096, "CPUs must not be longer than 4096 bytes"},
			{len(c.VNPUs) > 64 || len(c.Faults) > 256, "there may be 64 VNPUs and 256 Faults at most"},
			{slices.ContainsFunc(c.VNPUs, func(v ascend.VNPU) bool { return uint(v.Cores) > 1024 }), "a vNPU's Cores must be 0 to 1024"},
			{slices.ContainsFunc(c.Faults, func(f Fault) bool { return f.Severity > ascend.SeverityCritical }), "a fault's Severity must be 0 to 3"},
			{len(c.EIDs) > 32 || slices.ContainsFunc(c.EIDs, func(e []ascend.EID) bool { return len(e) > 32 }), "EIDs may have 32 lists of 32 at most"},
		} {
			if rule.broken {
				return fmt.Errorf("chip %d: %s", i, rule.text)
			}
		}
	}
	_, err := FromProfile(*p)
	return err
}
