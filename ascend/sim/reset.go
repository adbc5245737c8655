package sim

import (
	"slices"

	"github.com/berth/berth/ascend"
)

// Reset is the record of a reset that took place.
type Reset struct {
	// Chip is the one that the call named.
	Chip    ascend.PhysicalID
	Channel ascend.ResetChannel
	// Group is every chip that went down.
	Group []ascend.PhysicalID
	// Killed are the processes that had one of them open.
	Killed []ascend.Process
}

// Processes implements [ascend.Resetter].
func (d *Driver) Processes(a ascend.Address) ([]ascend.Process, error) {
	return ask(d, CallProcesses, a, func(c *chip) ([]ascend.Process, error) { return copyOf(c.processes), nil })
}

// Partner implements [ascend.Resetter].
func (d *Driver) Partner(a ascend.Address) (card ascend.CardID, ok bool, err error) {
	err = d.onChip(CallPartner, a, func(c *chip) error {
		if d.family != ascend.FamilyA3 {
			return ascend.StatusUnsupported
		}
		if ok = c.Partner != nil; ok {
			card = *c.Partner
		}
		return nil
	})
	return card, ok, err
}

// Reset implements [ascend.Resetter]. It takes the chip's whole group down, in
// use or not, until one member has been polled with Booted often enough. Out of
// band it needs a Rescan too, and is the only way to reach a dropped card.
func (d *Driver) Reset(a ascend.Address, channel ascend.ResetChannel) error {
	return d.onChip(CallReset, a, func(c *chip) error {
		switch {
		case channel > ascend.InBand, c.Product == ascend.Product300IDuo && c.Slot != 0:
			return ascend.StatusBadParameter
		case channel == ascend.OutOfBand && !c.OutOfBand:
			return ascend.StatusUnsupported
		case channel == ascend.InBand && c.dropped:
			return ascend.StatusResetFailed
		}
		reset := Reset{Chip: c.Physical, Channel: channel}
		for _, member := range d.group(c) {
			reset.Group = append(reset.Group, member.Physical)
			reset.Killed = append(reset.Killed, member.processes...)
			member.processes, member.booting, member.pollsLeft = nil, true, d.polls
			member.unscanned = channel == ascend.OutOfBand
		}
		d.resets = append(d.resets, reset)
		return nil
	})
}

func (d *Driver) group(c *chip) []*chip {
	return slices.DeleteFunc(slices.Clone(d.chips), func(o *chip) bool { return o.ResetGroup != c.ResetGroup })
}

// OutOfBandReady implements [ascend.Resetter].
func (d *Driver) OutOfBandReady(a ascend.Address) (ready bool, err error) {
	err = d.onChip(CallOutOfBandReady, a, func(c *chip) (err error) {
		ready, err = offered(true, c.OutOfBand)
		return err
	})
	return ready, err
}

// PreReset implements [ascend.Resetter].
func (d *Driver) PreReset(a ascend.Address) error {
	return d.onChip(CallPreReset, a, func(c *chip) error {
		_, err := offered(true, c.OutOfBand)
		return err
	})
}

// Rescan implements [ascend.Resetter].
func (d *Driver) Rescan(a ascend.Address) error {
	return d.onChip(CallRescan, a, func(c *chip) error {
		if !c.OutOfBand {
			return ascend.StatusUnsupported
		}
		for _, member := range d.group(c) {
			if member.unscanned {
				member.unscanned, member.dropped = false, false
			}
		}
		return nil
	})
}

// Booted implements [ascend.Resetter]. The first "no" after a reset is
// [ascend.StatusNotReady].
func (d *Driver) Booted(a ascend.Address) (booted bool, err error) {
	err = d.onChip(CallBooted, a, func(c *chip) error {
		switch {
		case c.dropped || c.unscanned:
			return ascend.StatusNotReady
		case c.booting && c.pollsLeft > 0:
			if c.pollsLeft--; c.pollsLeft == d.polls-1 {
				return ascend.StatusNotReady
			}
			return nil
		case c.booting:
			for _, member := range d.group(c) {
				d.boot(member)
			}
		}
		booted = true
		return nil
	})
	return booted, err
}

func (d *Driver) boot(c *chip) {
	c.booting = false
	d.clear(c, func(f Fault) bool { return !f.SurvivesReset })
	d.emit(c, Fault{Code: ascend.CodeResetFinished}, ascend.OneOff)
}
