package chaos

import (
	"errors"
	"os"
	"slices"

	"github.com/berth/berth/ascend"
)

// checkSafety checks what has to hold at every moment, whatever else is wrong.
func (c *campaign) checkSafety() {
	c.takeInResets()
	if inDriver, registering := c.driver.Overlaps(), c.kubelet.Overlaps(); inDriver+registering > 0 {
		c.t.Fatalf("%d driver calls and %d registrations overlapped others", inDriver, registering)
	}
	list, published := c.kubelet.Lists()[c.resource()], c.published()
	unhealthy := unhealthyIDs(list)
	for _, p := range c.pods {
		if p.vnpu != 0 && !slices.ContainsFunc(c.hardware.VNPUs(p.chips[0].Physical), func(v ascend.VNPU) bool { return v.ID == p.vnpu && v.Cores == p.share }) {
			c.t.Fatalf("%s has lost its vNPU %d on %v", p.Name, p.vnpu, p.chips[0])
		}
		if p.limitsFile != "" {
			if text, err := os.ReadFile(p.limitsFile); string(text) != p.limits {
				c.t.Fatalf("%s has lost its limits %q: now %q (%v)", p.Name, p.limits, text, err)
			}
		}
		if !p.settled || p.exposed {
			continue
		}
		if p.hasAny(unhealthy) {
			c.t.Fatalf("the kubelet is told that an ID of %s is unhealthy, but its chips %v have no grave fault", p.Name, p.chips)
		}
		if slices.ContainsFunc(p.chips, published.unhealthy) {
			c.t.Fatalf("the ConfigMap calls a chip of %s unhealthy, but %v have no grave fault: %v", p.Name, p.chips, published)
		}
	}
}

// takeInResets checks the resets since its last call, so it has to be called
// before pods come and go. A reset cures the faults that ask for one.
func (c *campaign) takeInResets() {
	for _, reset := range c.hardware.Resets()[c.resets:] {
		c.resets++
		c.note("resets", reset.Group)
		for _, id := range reset.Group {
			chip := c.chips[id]
			if holders := c.holders(chip); len(holders) > 0 {
				c.t.Fatalf("%v was reset under %s", chip, holders[0].Name)
			}
			if !chip.resettable {
				c.t.Fatalf("%v was reset for no reason", chip)
			}
			if chip.fault == codeRestart {
				c.clearFault(chip)
			}
		}
	}
}

// checkGift checks one chip of a pod that has just been admitted.
func (c *campaign) checkGift(o *order, chip *chip) {
	for _, other := range c.holders(chip) {
		if c.used(chip)+o.share > c.idsPerChip || o.vnpu == other.vnpu && o.limitsFile == other.limitsFile {
			c.t.Fatalf("%v was given twice: to %s and to %s", chip, other.Name, o.Name)
		}
	}
	if !slices.Contains(o.candidates, chip) {
		c.t.Fatalf("%s was meant for %v and got %v", o.Name, o.candidates, chip)
	}
	if chip.barred() && !chip.changed {
		c.t.Fatalf("%s got %v, whose fault %v was known", o.Name, chip, chip.fault)
	}
	if _, err := c.hardware.Board(chip.Address); errors.Is(err, ascend.StatusNotReady) {
		c.t.Fatalf("%s got %v, which is down for a reset", o.Name, chip)
	}
}
