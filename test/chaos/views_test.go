package chaos

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/framework"
	"github.com/berth/berth/framework/kubelettest"
	plugin "github.com/berth/berth/vendors/ascend"
)

const (
	lookEvery = 20 * time.Millisecond
	// lingerLimit is how long a chip may count as held after its pod has left. Steps
	// go on meanwhile, since the plugin rightly takes ten seconds over some pods.
	lingerLimit = 20 * time.Second
)

// status is the part of "status -o json" that the model knows.
type status struct {
	Live, Ready bool
	StateFile   struct{ Writable bool }
	Chips       []struct {
		Healthy bool
		State   string
		Why     string
		Holders []struct{ Name string }
	}
}

// status runs the command only if exact, since that is too slow to repeat often.
func (c *campaign) status(exact bool) (s status, err error) {
	var text []byte
	if exact {
		text, err = c.command("status", "-o", "json").Output()
	} else {
		ctx, cancel := context.WithTimeout(c.t.Context(), bound)
		defer cancel()
		report, failed := plugin.NewClient(plugin.Options{StateDir: c.path("state")}).Status(ctx)
		text, err = json.Marshal(report)
		err = errors.Join(failed, err)
	}
	return s, errors.Join(err, json.Unmarshal(text, &s))
}

// deviceList is that of the device-info ConfigMap.
type deviceList map[framework.ResourceName]string

func (c *campaign) published() deviceList {
	object := c.api.ConfigMap("kube-system", "mindx-dl-deviceinfo-"+nodeName)
	if object == nil {
		return nil
	}
	var info struct {
		DeviceInfo struct{ DeviceList deviceList }
	}
	must(c.t, json.Unmarshal([]byte(object.Data["DeviceInfoCfg"]), &info))
	delete(info.DeviceInfo.DeviceList, chipResource+"-Fault") // It would swamp every message.
	return info.DeviceInfo.DeviceList
}

func (l deviceList) has(key framework.ResourceName, c *chip) bool {
	return slices.Contains(strings.Split(l[key], ","), c.String())
}

func (l deviceList) unhealthy(c *chip) bool { return l.has(chipResource+"-Unhealthy", c) }

type idSet map[framework.DeviceID]bool

func unhealthyIDs(list kubelettest.List) idSet {
	ids := idSet{}
	for _, device := range list.Devices {
		if !device.Healthy {
			ids[device.ID] = true
		}
	}
	return ids
}

func (p *pod) hasAny(ids idSet) bool {
	return slices.ContainsFunc(p.ids, func(id framework.DeviceID) bool { return ids[id] })
}

// awaitAgreement waits until the views show the model, as far as the troubles
// allow. Unless exact, a chip may linger as held or be withdrawn for a reset.
func (c *campaign) awaitAgreement(exact bool) {
	began := time.Now()
	for ; ; time.Sleep(lookEvery) {
		select {
		case <-c.plugin.exited:
			c.t.Fatalf("the plugin has ended by itself: %v", c.plugin.cmd.ProcessState)
		default:
		}
		c.checkSafety()
		if c.amnesic = c.amnesic && c.troubled(apiLink); c.amnesic || c.troubled(driver) {
			c.counts["steps with safety checks only"]++
			return
		}
		err := c.compare(exact)
		if err == nil {
			break
		}
		if time.Since(began) > bound {
			c.t.Fatalf("after %v: %v", bound, err)
		}
		if exact {
			time.Sleep(10 * lookEvery)
		}
	}
	if !exact {
		c.agreements = append(c.agreements, time.Since(began))
	}
}

// compare returns the first difference between the model and a view. If there is
// none, it notes in the model what the plugin is now known to know.
func (c *campaign) compare(exact bool) error {
	online, flapping := !c.troubled(apiLink), c.flapping
	if !c.troubled(events) {
		flapping = nil
	}
	s, err := c.status(exact)
	if err != nil || !s.Live || !s.Ready || len(s.Chips) != len(c.chips) || exact && !s.StateFile.Writable {
		return errors.Join(fmt.Errorf("the status is %+v", s), err)
	}
	published := c.published()
	for _, chip := range c.chips {
		if chip == flapping {
			continue
		}
		if err := c.compareChip(chip, s, exact); err != nil {
			return err
		}
		if online {
			if err := c.comparePublished(chip, s, published, exact); err != nil {
				return err
			}
		}
	}
	if err := c.compareList(s, exact); err != nil {
		return err
	}
	if exact {
		if err := c.compareLeftovers(); err != nil {
			return err
		}
	}

	if !s.StateFile.Writable {
		c.counts["steps that ended with the state file unwritable"]++
	}
	if online {
		c.noteAgreement(s, flapping)
	}
	return nil
}

func (c *campaign) noteAgreement(s status, flapping *chip) {
	for _, chip := range c.chips {
		seen := s.Chips[chip.Physical]
		chip.changed = chip == flapping
		if len(seen.Holders) == len(c.holders(chip)) && len(c.hardware.VNPUs(chip.Physical)) <= len(seen.Holders) {
			chip.vacated = time.Time{}
		}
		chip.resettable = chip.resettable && (c.resetDue(chip) || !seen.Healthy || chip.changed)
	}
	for _, p := range c.pods {
		p.settled, p.exposed = true, slices.ContainsFunc(p.chips, func(c *chip) bool { return c.grave() || c.changed })
	}
}

func (c *campaign) resetDue(of *chip) bool {
	return slices.ContainsFunc(c.group(of), func(member *chip) bool { return member.fault == codeRestart })
}

// mayBeWithdrawn is false for the neighbours of a busy chip.
func (c *campaign) mayBeWithdrawn(of *chip) bool {
	return of.resettable && !slices.ContainsFunc(c.group(of), func(member *chip) bool { return c.used(member) > 0 })
}

// lingers reports whether the plugin may still think that a pod is on the chip.
func (c *campaign) lingers(chip *chip, exact bool) bool {
	return !exact && !chip.vacated.IsZero() && min(time.Since(chip.vacated), c.since(apiLink), c.since(driver), c.since(disk)) < lingerLimit
}

func (c *campaign) compareChip(chip *chip, s status, exact bool) error {
	seen, holders, lingers := s.Chips[chip.Physical], c.holders(chip), c.lingers(chip, exact)
	idle := len(holders) == 0
	mayBeOut := chip.grave() || idle && (chip.barred() || !exact && c.mayBeWithdrawn(chip))
	switch {
	case seen.Healthy && (chip.grave() || chip.barred() && idle && !lingers):
		return fmt.Errorf("%v has the fault %v, and its status is %+v", chip, chip.fault, seen)
	case !seen.Healthy && !mayBeOut:
		return fmt.Errorf("%v should be healthy, and its status is %+v", chip, seen)
	case chip.barred() && seen.Why == "", !chip.barred() && !chip.resettable && chip.fault == 0 && !idle && seen.Why != "" && !c.troubled(events):
		return fmt.Errorf("%v has the fault %v, and the reason in its status is %q", chip, chip.fault, seen.Why)
	case !idle && len(seen.Holders) == 0, idle && !lingers && len(seen.Holders) > 0, exact && len(seen.Holders) != len(holders):
		return fmt.Errorf("%v has %d pods, and its status is %+v", chip, len(holders), seen)
	}
	for _, p := range holders {
		if exact && !slices.Contains(seen.Holders, struct{ Name string }{p.Name}) {
			return fmt.Errorf("%s is on %v, whose status is %+v", p.Name, chip, seen)
		}
	}
	return nil
}

func (c *campaign) comparePublished(chip *chip, s status, published deviceList, exact bool) error {
	healthy, free := s.Chips[chip.Physical].Healthy, published.has(chipResource, chip)
	room := c.used(chip) == 0 || c.sharing == byQuota && c.used(chip) < c.idsPerChip
	switch {
	case published.unhealthy(chip) == healthy:
		return fmt.Errorf("status says that %v is healthy: %v, and the ConfigMap has %v", chip, healthy, published)
	case free && (!room || !healthy || chip.barred()):
		return fmt.Errorf("%v is taken or faulty, and the ConfigMap has %v", chip, published)
	case !free && room && healthy && !chip.barred() && !c.lingers(chip, exact):
		return fmt.Errorf("%v is free, and the ConfigMap has %v", chip, published)
	}
	return nil
}

// compareList holds the kubelet's list against a status that fits the model.
func (c *campaign) compareList(s status, exact bool) error {
	list := c.kubelet.Lists()[c.resource()]
	unhealthy := unhealthyIDs(list)
	out := c.where(func(chip *chip) bool { return !s.Chips[chip.Physical].Healthy })
	// The free parts of a chip that is left to its pods are unhealthy too.
	least, most := len(out)*c.idsPerChip, len(out)*c.idsPerChip
	for _, chip := range c.where(func(chip *chip) bool { return c.sharing != never && s.Chips[chip.Physical].State == "draining" }) {
		spare := c.idsPerChip - c.used(chip)
		if most += spare; !c.lingers(chip, exact) {
			least += spare
		}
	}
	if len(list.Devices) != len(c.chips)*c.idsPerChip || len(unhealthy) < least || len(unhealthy) > most ||
		!c.volcano && slices.ContainsFunc(out, func(chip *chip) bool { return !unhealthy[framework.DeviceID(chip.String())] }) {
		return fmt.Errorf("%v are unhealthy, and of the kubelet's %d IDs these %d are: %.300s", out, len(list.Devices), len(unhealthy), fmt.Sprint(unhealthy))
	}
	for _, p := range c.pods {
		if sick := slices.ContainsFunc(p.chips, func(chip *chip) bool { return slices.Contains(out, chip) }); sick != p.hasAny(unhealthy) {
			return fmt.Errorf("%s is on an unhealthy chip: %v, and the kubelet is told otherwise", p.Name, sick)
		}
	}
	return nil
}

// compareLeftovers finds vNPUs and folders of limits that no pod has.
func (c *campaign) compareLeftovers() error {
	folders, err := filepath.Glob(c.path("host/etc/enpu/*/*"))
	made := len(folders)
	for _, chip := range c.chips {
		made += len(c.hardware.VNPUs(chip.Physical))
	}
	held := slices.DeleteFunc(slices.Clone(c.pods), func(p *pod) bool { return p.vnpu == 0 && p.limitsFile == "" })
	if made != len(held) {
		return fmt.Errorf("there are %d vNPUs or folders of limits for %d pods", made, len(held))
	}
	return err
}
