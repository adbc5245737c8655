package mindcluster

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/health"
)

// Node is what a node's labels and annotations are made from.
type Node struct {
	Inventory ascend.Inventory
	Names     ascend.Names
	// Devices are the names for baseDeviceInfos, each with the chip it is on.
	Devices map[ascend.DeviceName]ascend.PhysicalID
	// LevelLists are the A5 chips' rank topologies. One that is not valid JSON
	// is left out.
	LevelLists map[ascend.PhysicalID]json.RawMessage
	// CardType is empty except on some A5 cards.
	CardType string
	// Stowing is nil if recovered chips return to service by themselves.
	Stowing *health.Stowing
}

// RecoverLabels returns the keys of the labels that publish [Node.Stowing].
func RecoverLabels(family ascend.Family) (chips, links string) {
	resource := string(ascend.NamesOf(family).Resource)
	return resource + "-Recover", resource + "-NetworkRecover"
}

// NodeMetadata is what a Node object should and should not have.
type NodeMetadata struct {
	Labels, Annotations map[string]string
	// DefaultLabels give way to a value that the node already has.
	DefaultLabels                   map[string]string
	DeleteLabels, DeleteAnnotations []string
	// DeleteResources are leftovers in the node's capacity and allocatable.
	DeleteResources []ascend.Resource
}

// Metadata returns the labels and annotations that MindCluster v26.0 and v26.1
// expect. Its maps are never nil. A label whose value is not known is left out.
func (n Node) Metadata() NodeMetadata {
	inv, place := n.Inventory, placeOf(n.Inventory.SuperPod())
	m := NodeMetadata{
		Annotations: map[string]string{
			"baseDeviceInfos": n.baseDeviceInfos(),
			"superPodID":      fmt.Sprint(place.superPod),
			"serverIndex":     fmt.Sprint(place.server),
			"rackID":          fmt.Sprint(place.rack),
			"serverType":      map[ascend.Family]string{ascend.FamilyA3: "A3", ascend.FamilyA5: "npu"}[inv.Family],
		},
		DeleteAnnotations: n.legacyAnnotations(),
	}
	m.Labels, m.DefaultLabels = n.labels()
	if n.CardType != "" {
		m.Annotations["cardType"] = n.CardType
	}
	if inv.Family == ascend.FamilyA5 {
		m.DeleteResources = []ascend.Resource{ascend.NamesOf(ascend.Family910).Resource}
	}
	switch chips, links := RecoverLabels(inv.Family); {
	case !inv.Family.Traits().Is910:
	case n.Stowing == nil:
		m.DeleteLabels = []string{chips, links}
	default:
		m.Labels[chips], m.Labels[links] = n.Stowing.Chips.Label(), n.Stowing.Links.Label()
	}
	return m
}

func (n Node) labels() (labels, defaults map[string]string) {
	labels, defaults = map[string]string{}, map[string]string{}
	set := func(in map[string]string, key, value string, applies bool) {
		if value = labelValue(value); applies && value != "" {
			in[key] = value
		}
	}
	inv, traits, place := n.Inventory, n.Inventory.Family.Traits(), placeOf(n.Inventory.SuperPod())
	a5 := inv.Family == ascend.FamilyA5
	cores := firstKnown(inv, func(c ascend.Chip) int { return c.Cores })
	hbm := firstKnown(inv, func(c ascend.Chip) uint64 { return c.HBM })
	board := firstKnown(inv, func(c ascend.Chip) ascend.BoardID { return c.Board })
	serverType := strings.Replace(fmt.Sprintf("%s-%d", inv.Family, cores), n.Names.Type+"-", n.Names.Prefix, 1)

	set(defaults, "accelerator", "huawei-"+traits.Base, inv.Family != ascend.Family310B)
	set(defaults, "servertype", serverType, cores > 0 && !a5)
	set(labels, "servertype", fmt.Sprintf("%s-%d", traits.Base, cores), cores > 0 && a5)
	set(labels, "node.kubernetes.io/npu.chip.name", firstKnown(inv, func(c ascend.Chip) string { return c.Name }), true)
	set(labels, "huawei.com/driver.version", inv.DriverVersion, true)
	set(labels, "mind-cluster/npu-chip-memory", fmt.Sprintf("%dG", hbm/1024), traits.Is910 && hbm > 0)
	set(labels, "accelerator-type", "card-910b-infer", inv.Family == ascend.Family910B && (board == 0x28 || board == 0x29))
	set(labels, "infer-card-type", "card-300i-duo", inv.Only(ascend.Product300IDuo))
	set(labels, "huawei.com/topotree.superpodid", fmt.Sprint(place.superPod), traits.SuperPods && place.superPod >= 0)
	set(labels, "huawei.com/topotree.rackid", fmt.Sprint(place.rack), a5 && place.rack >= 0)
	set(labels, "huawei.com/topotree.serverid", fmt.Sprint(place.server), a5 && place.server >= 0)
	return labels, defaults
}

func firstKnown[T comparable](inv ascend.Inventory, field func(ascend.Chip) T) (unknown T) {
	for _, chip := range inv.Chips {
		if value := field(chip); value != unknown {
			return value
		}
	}
	return unknown
}

var notInLabel = regexp.MustCompile(`[^A-Za-z0-9._-]+`)

// labelValue makes text valid as a label's value, since a bad one would have
// the whole patch refused.
func labelValue(text string) string {
	text = strings.TrimLeft(notInLabel.ReplaceAllString(text, "-"), "._-")
	return strings.TrimRight(text[:min(len(text), 63)], "._-")
}

func (n Node) baseDeviceInfos() string {
	type entry struct {
		DeviceID      *ascend.LogicID `json:",omitempty"`
		IP            string
		SuperDeviceID uint32
		LevelList     json.RawMessage `json:"levelList,omitempty"`
	}
	entries := map[ascend.DeviceName]entry{}
	for name, id := range n.Devices {
		chip, ok := n.Inventory.Chip(id)
		if !ok {
			continue
		}
		e := entry{IP: addressText(chip.IP), SuperDeviceID: superDeviceID(chip), LevelList: n.levelList(id)}
		if n.Inventory.Family == ascend.FamilyA5 {
			e.DeviceID = &chip.Logic
		}
		entries[name] = e
	}
	return encode(entries)
}

func superDeviceID(chip ascend.Chip) uint32 {
	if chip.SuperPod == nil {
		return 0
	}
	return chip.SuperPod.DeviceID
}

func (n Node) levelList(id ascend.PhysicalID) json.RawMessage {
	var levels []json.RawMessage
	if json.Unmarshal(n.LevelLists[id], &levels) != nil || len(levels) == 0 {
		return nil
	}
	return n.LevelLists[id]
}

// legacyAnnotations are where old releases kept the lists of chips.
func (n Node) legacyAnnotations() []string {
	names := ascend.NamesOf(n.Inventory.Family)
	whole := string(names.Resource)
	keys := []string{whole, whole + "-Unhealthy", whole + "-NetworkUnhealthy", string(ascend.CoreResource)}
	for _, template := range n.Inventory.Family.Traits().Templates {
		keys = append(keys, string(names.ForTemplate(template).Resource))
	}
	return keys
}

// Patch returns what has to change on a node that has the given labels and
// annotations, as in a JSON merge patch: nil removes a key.
func (m NodeMetadata) Patch(labels, annotations map[string]string) (labelPatch, annotationPatch map[string]*string) {
	labelPatch = difference(labels, m.Labels, m.DeleteLabels)
	for key, value := range m.DefaultLabels {
		// MindCluster's own plugin can leave the driver's "not supported" code
		// in place of a core count. No operator chose that.
		if old, ok := labels[key]; !ok || strings.HasSuffix(old, "-8255") && old != value {
			labelPatch[key] = &value
		}
	}
	return labelPatch, difference(annotations, m.Annotations, m.DeleteAnnotations)
}

func difference(have, want map[string]string, unwanted []string) map[string]*string {
	patch := map[string]*string{}
	for _, key := range unwanted {
		if _, ok := have[key]; ok {
			patch[key] = nil
		}
	}
	for key, value := range want {
		if old, ok := have[key]; !ok || old != value {
			patch[key] = &value
		}
	}
	return patch
}
