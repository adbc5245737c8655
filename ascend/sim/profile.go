package sim

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/berth/berth/ascend"
)

// Profile describes the hardware of a node. It can be stored as JSON.
type Profile struct {
	// Family decides which calls are supported and how chips are addressed.
	Family  ascend.Family
	Version string
	// Chips are in the driver's order.
	Chips []Chip
	// BootPolls is how often a chip answers Booted with "no" after a reset.
	BootPolls int
	// Notes are for people: what [Record] could not express otherwise.
	Notes []string `json:",omitempty"`
}

// Chip is one simulated chip. The query for a property that is left zero is
// not supported, except that a board ID may be 0.
type Chip struct {
	ascend.Chip
	// CPUs is the chip's CPU affinity.
	CPUs string
	// Links lead to each of the profile's chips, in order.
	Links []ascend.LinkType
	EIDs  [][]ascend.EID
	// Partner is the A3 card that resets together with this chip's.
	Partner *ascend.CardID
	// ResetGroup is equal among chips that go down together.
	ResetGroup int
	// OutOfBand says that the chip can be reset through the BMC.
	OutOfBand bool

	// Shared is the share mode at the start, and Faults are active then.
	Shared bool    `json:",omitempty"`
	Faults []Fault `json:",omitempty"`
	// Fails has the calls that always fail on this chip, with their answers.
	Fails map[Call]ascend.Status `json:",omitempty"`
}

// Profiles lists the names of the built-in profiles, sorted.
func Profiles() []string { return slices.Sorted(maps.Keys(models())) }

// Lookup returns a profile, which the caller may change. A name with a dot or a
// slash is the path of one that is stored as JSON; any other is a built-in one.
func Lookup(name string) (Profile, error) {
	if strings.ContainsAny(name, "./") {
		return load(name)
	}
	return Resized(name, 0)
}

// Resized returns a built-in profile with a given number of chips, up to 256.
// With 0 it has the usual number.
func Resized(name string, chips int) (Profile, error) {
	m, ok := models()[name]
	if !ok {
		return Profile{}, fmt.Errorf("no simulator profile %.64q; choose from %s, or give a path such as ./node.json", name, strings.Join(Profiles(), ", "))
	}
	if chips < 0 || chips > 256 {
		return Profile{}, fmt.Errorf("a simulated node cannot have %d chips", chips)
	}
	if chips > 0 {
		m.chips = chips
	}
	return m.profile(), nil
}

// model is the recipe for a profile.
type model struct {
	family    ascend.Family
	name      string
	cores     int
	hbm       uint64
	board     ascend.BoardID
	mainBoard ascend.MainBoardID
	products  []ascend.Product // dealt out to the cards in turn
	chips     int
	twin      bool // two chips to a card
	together  int  // chips to a reset group, if more than a card's
	outOfBand bool
	fabric    ascend.LinkType // joins the chips of a ring
	ring      int
	superPod  *ascend.SuperPod
	eids      []string // those of physical ID 0
	shuffled  bool
}

func models() map[string]model {
	const none = 0xFFFFFFFF
	with := func(m model, change func(*model)) model { change(&m); return m }
	sold := func(products ...ascend.Product) []ascend.Product { return products }
	shuffled := func(m *model) { m.shuffled = true }

	p := model{family: ascend.Family310P, name: "310P3", cores: 8, board: 0x64, chips: 4, products: sold(ascend.Product300IPro)}
	b := model{
		family: ascend.Family910B, name: "910B3", cores: 20, hbm: 65536, board: 0x30,
		chips: 8, together: 8, fabric: ascend.LinkHCCS, ring: 8,
	}
	a3 := model{
		family: ascend.FamilyA3, name: "910B4", cores: 24, hbm: 65536, board: 0xb1, mainBoard: 0x18,
		chips: 16, twin: true, outOfBand: true, fabric: ascend.LinkSwitchedHCCS, ring: 256,
		superPod: &ascend.SuperPod{Size: 384, ID: 7, ServerIndex: 2, RackID: 3},
	}
	card := model{
		family: ascend.FamilyA5, name: "Ascend950PR", cores: 32, hbm: 114688, board: 0x1b, mainBoard: 0x68, chips: 4,
		superPod: &ascend.SuperPod{Size: none, ID: none, ServerIndex: none, RackID: none},
	}
	server := model{
		family: ascend.FamilyA5, name: "Ascend950DT", cores: 32, hbm: 147456, board: 0x28, mainBoard: 0x23,
		chips: 8, outOfBand: true, fabric: ascend.LinkUB, ring: 8,
		superPod: &ascend.SuperPod{Size: 64, ID: 7, ServerIndex: 2, RackID: 3},
		eids:     []string{"::20:10:0:df00:40b", "::10:0:df00:b5", "::120:0:ffff:c633:6402", "::100:0:ffff:c633:6401"},
	}
	return map[string]model{
		"310":      {family: ascend.Family310, name: "310", cores: 2, board: 0x01, chips: 4, products: sold("Atlas 300I Model 3000")},
		"310B":     {family: ascend.Family310B, name: "310B1", cores: 1, board: 0x42, chips: 1, products: sold("Atlas 200I A2")},
		"310P":     p,
		"300I-Duo": with(p, func(m *model) { m.twin, m.products = true, sold(ascend.Product300IDuo) }),
		"310P-mixed": with(p, func(m *model) {
			m.chips, m.products = 3, sold(ascend.Product300V, ascend.Product300VPro, ascend.Product300IPro)
		}),
		"200I-SoC": with(p, func(m *model) { m.name, m.chips, m.products = "310P1", 1, sold(ascend.Product200ISoC) }),
		"910": {
			family: ascend.Family910, name: "910A", cores: 32, hbm: 32768, board: 0x20, chips: 8, together: 4,
		},
		"910B":          b,
		"910B-shuffled": with(b, shuffled),
		"910B-16":       with(b, func(m *model) { m.name, m.cores, m.board, m.chips, m.together = "910B2C", 24, 0x51, 16, 16 }),
		"910B-infer": with(b, func(m *model) {
			m.name, m.hbm, m.board, m.together, m.ring, m.outOfBand = "910B4", 32768, 0x28, 0, 1, true
		}),
		"A3":          a3,
		"A3-shuffled": with(a3, shuffled),
		"A3-9000":     with(a3, func(m *model) { m.mainBoard = 0x1c }),
		"A5-card":     card,
		"A5-card-4P": with(card, func(m *model) {
			m.board, m.mainBoard, m.fabric, m.ring = 0x1a, 0x6c, ascend.LinkUB, 4
			m.eids = []string{"::10:0:dfdf:20", "::10:0:dfdf:28", "::10:0:dfdf:30", "::10:0:dfdf:50"}
		}),
		"A5-server":   server,
		"A5-shuffled": with(server, shuffled),
		"A5-pod": with(server, func(m *model) {
			m.board, m.mainBoard = 0x08, 0x03
			m.superPod = &ascend.SuperPod{Size: 64, ID: 7, ServerIndex: 2, RackID: 3, Type: 1}
			m.eids = []string{
				"::20:10:0:df00:1", "::20:10:0:df00:40a", "::20:10:0:df00:802",
				"::10:0:df00:b5", "::10:0:df00:4b7", "::60:10:0:df00:c1",
			}
		}),
	}
}

func (m model) profile() Profile {
	p := Profile{Family: m.family, Version: "25.2.0", BootPolls: 2}
	for i := range m.chips {
		p.Chips = append(p.Chips, m.chip(i))
	}
	return p
}

// card returns the index of the i-th chip's card, and its slot there.
func (m model) card(i int) (card, slot int) {
	if m.twin {
		return i / 2, i % 2
	}
	return i, 0
}

func (m model) cardID(card int) ascend.CardID {
	if m.shuffled {
		return ascend.CardID(32 + card)
	}
	return ascend.CardID(card)
}

func (m model) chip(i int) Chip {
	card, slot := m.card(i)
	physical := i
	if m.shuffled {
		physical = (i + 2) % m.chips // not its own inverse, so a conversion the wrong way round shows
	}
	c := Chip{OutOfBand: m.outOfBand, ResetGroup: card, Chip: ascend.Chip{
		Address:  ascend.Address{Card: m.cardID(card), Slot: ascend.CardSlot(slot), Logic: ascend.LogicID(i)},
		Physical: ascend.PhysicalID(physical),
		Name:     m.name, Cores: m.cores, Board: m.board, MainBoard: m.mainBoard, HBM: m.hbm,
		Die: ascend.DieID(fmt.Sprintf("5A1B%04X-0000C0DE-%08X-0BADCAFE-%08X", physical, uint32(m.board), 0xE000+physical)),
		PCI: ascend.PCIAddress(fmt.Sprintf("%04x:%02x:00.0", i/16, 0xc1-i%16*0x0b)),
	}}
	if m.together > 0 {
		c.ResetGroup = i / m.together
	}
	if len(m.products) > 0 {
		c.Product = m.products[card%len(m.products)]
	}
	if m.family.Traits().RoCE {
		c.IP = netip.AddrFrom4([4]byte{198, 51, 100, byte(10 + physical)})
	}
	if m.superPod != nil {
		c.SuperPod = new(*m.superPod)
		if m.ring > 0 {
			c.SuperPod.DeviceID = c.SuperPod.ServerIndex<<22 | uint32(physical)
		}
	}
	if m.family == ascend.Family910B || m.family == ascend.FamilyA3 || m.family == ascend.FamilyA5 {
		for j := range m.chips {
			c.Links = append(c.Links, m.link(i, j))
		}
	}
	if m.family == ascend.Family910B || m.family == ascend.FamilyA5 {
		c.CPUs = fmt.Sprintf("%d-%d", m.numa(i)*48, m.numa(i)*48+47)
	}
	if partner := card ^ 4; m.family == ascend.FamilyA3 && m.mainBoard != 0x1c && partner < m.chips/2 {
		c.Partner, c.ResetGroup = new(m.cardID(partner)), min(card, partner)
	}
	if m.family == ascend.FamilyA5 {
		c.Card = ascend.CardID(c.Logic)
		if m.mainBoard < 0x40 {
			c.PCI = "" // attached by UB
		}
	}
	if len(m.eids) > 0 {
		c.EIDs = [][]ascend.EID{m.endpoints(byte(physical))}
	}
	return c
}

func (m model) numa(i int) int { return 2 * i / m.chips }

func (m model) link(i, j int) ascend.LinkType {
	switch {
	case i == j:
		return ascend.LinkSelf
	case m.twin && i/2 == j/2:
		return ascend.LinkSIO
	case m.ring > 0 && i/m.ring == j/m.ring:
		return m.fabric
	case m.numa(i) != m.numa(j):
		return ascend.LinkAcrossNUMA
	case i/2 == j/2:
		return ascend.LinkPCIeSwitch
	}
	return ascend.LinkHostBridge
}

// endpoints makes a chip's EIDs its own without changing their function, die or port.
func (m model) endpoints(physical byte) []ascend.EID {
	var eids []ascend.EID
	for _, text := range m.eids {
		eid := ascend.EID(netip.MustParseAddr(text).As16())
		if carriesIPv4 := eid[10] == 0xff; carriesIPv4 {
			eid[15] += 2 * physical
		} else {
			eid[11] = physical
		}
		eids = append(eids, eid)
	}
	return eids
}
