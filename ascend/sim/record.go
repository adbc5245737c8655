package sim

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/berth/berth/ascend"
)

// Record returns a profile that answers queries as the owner's driver does now.
// It changes nothing, and subscribes to nothing. IP addresses, EIDs, die IDs and
// the place in a super pod are replaced by invented ones, so that the result can
// be published. The driver does not tell how chips reset: each card is taken to
// reset in band, with its partner. Family is empty for chips of no known family.
func Record(ctx context.Context, owner *ascend.Owner) (Profile, error) {
	listing, err := ascend.Call(ctx, owner, "list chips", func(d ascend.Driver) (ascend.Listing, error) {
		if err := d.Init(); err != nil {
			return ascend.Listing{}, err
		}
		return d.List()
	})
	if err != nil {
		return Profile{}, err
	}
	r := &recorder{ctx: ctx, owner: owner, Profile: Profile{BootPolls: 2}}
	r.Version, _ = ascend.Call(ctx, owner, "read the version", ascend.Driver.Version) // Old drivers have none.
	for _, err := range listing.Missing {
		r.Notes = append(r.Notes, err.Error())
	}
	for _, address := range listing.Chips {
		r.describe(address)
	}
	for i := range r.Chips {
		r.link(&r.Chips[i])
		r.Chips[i].disguise()
	}
	return r.Profile, r.err
}

type recorder struct {
	Profile
	ctx   context.Context
	owner *ascend.Owner
	// err is the first call that got no answer at all.
	err error
}

// note returns the answer to a query. A failure goes into the chip's Fails, by
// its status alone, since its text may quote an address.
func note[T any](r *recorder, c *Chip, call Call, query func(ascend.Driver, ascend.Address) (T, error)) (answer T, ok bool) {
	address := c.Address
	answer, err := ascend.Call(r.ctx, r.owner, string(call), func(d ascend.Driver) (T, error) { return query(d, address) })
	if status, refused := errors.AsType[ascend.Status](err); refused {
		c.Fails[call] = status
	} else {
		r.err = cmp.Or(r.err, err)
	}
	return answer, err == nil
}

func (r *recorder) describe(address ascend.Address) {
	c := &Chip{Chip: ascend.Chip{Address: address}, Fails: map[Call]ascend.Status{}, ResetGroup: int(address.Card)}
	var ok bool
	c.Physical, ok = note(r, c, CallPhysicalID, ascend.Driver.PhysicalID)
	if !ok || slices.ContainsFunc(r.Chips, func(o Chip) bool { return o.Physical == c.Physical }) {
		r.Notes = append(r.Notes, fmt.Sprintf("logic ID %d is left out: it has no physical ID of its own (status %d)", address.Logic, c.Fails[CallPhysicalID]))
		return
	}
	info, _ := note(r, c, CallChipInfo, ascend.Driver.ChipInfo)
	split, _ := note(r, c, CallPartition, ascend.Driver.Partition)
	c.Name, c.Cores, c.VNPUs = info.Name, cmp.Or(split.Cores, info.Cores), split.VNPUs
	c.Board, _ = note(r, c, CallBoard, ascend.Driver.Board)
	if r.Family == "" {
		r.Family, _ = ascend.FamilyOf(c.Name, c.Board)
	}
	c.MainBoard, _ = note(r, c, CallMainBoard, ascend.Driver.MainBoard)
	c.Product, _ = note(r, c, CallProduct, ascend.Driver.Product)
	c.HBM, _ = note(r, c, CallHBMSize, ascend.Driver.HBMSize)
	c.Die, _ = note(r, c, CallDieID, ascend.Driver.DieID)
	c.IP, _ = note(r, c, CallIP, ascend.Driver.IP)
	c.PCI, _ = note(r, c, CallPCIAddress, ascend.Driver.PCIAddress)
	c.CPUs, _ = note(r, c, CallCPUAffinity, ascend.Driver.CPUAffinity)
	c.EIDs, _ = note(r, c, CallEIDs, ascend.Driver.EIDs)
	c.Shared, _ = note(r, c, CallShareMode, ascend.Driver.ShareMode)
	if pod, ok := note(r, c, CallSuperPod, ascend.Driver.SuperPod); ok {
		c.SuperPod = &pod
	}
	if r.Family == ascend.FamilyA3 {
		c.Partner, _ = note(r, c, CallPartner, partner)
	}
	if c.Partner != nil {
		c.ResetGroup = int(min(c.Card, *c.Partner))
	}
	// The driver rates a chip, not each of its codes.
	codes, _ := note(r, c, CallFaultCodes, ascend.Driver.FaultCodes)
	worst, _ := note(r, c, CallHealth, ascend.Driver.Health)
	for _, code := range codes {
		c.Faults = append(c.Faults, Fault{Code: code, Severity: worst})
	}
	if len(codes) == 0 && worst > ascend.SeverityNotice {
		r.Notes = append(r.Notes, fmt.Sprintf("chip %d has health %d and no fault code", c.Physical, worst))
	}
	r.Chips = append(r.Chips, *c)
}

func partner(d ascend.Driver, a ascend.Address) (*ascend.CardID, error) {
	card, ok, err := d.Partner(a)
	if !ok {
		return nil, err
	}
	return &card, err
}

// link keeps a failure only if no link of the chip could be read.
func (r *recorder) link(c *Chip) {
	links, answered := make([]ascend.LinkType, len(r.Chips)), false
	for i, peer := range r.Chips {
		if peer.Address == c.Address {
			continue
		}
		link, ok := note(r, c, CallLink, func(d ascend.Driver, a ascend.Address) (ascend.LinkType, error) { return d.Link(a, peer.Address) })
		if links[i], answered = link, answered || ok; !ok {
			links[i] = ascend.LinkUnknown
		}
	}
	if answered {
		c.Links = links
		delete(c.Fails, CallLink)
	}
}

// disguise replaces whatever could identify the machine or its network.
func (c *Chip) disguise() {
	id := byte(c.Physical)
	if c.IP.Is4() {
		c.IP = netip.AddrFrom4([4]byte{203, 0, 113, id + 1})
	} else if c.IP.IsValid() {
		c.IP = netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 14: 1, 15: id})
	}
	if c.Die != "" {
		c.Die = ascend.DieID(fmt.Sprintf("00000000-00000000-00000000-00000001-%08X", id))
	}
	if pod := c.SuperPod; pod != nil {
		for field, invented := range map[*uint32]uint32{&pod.ID: 1, &pod.ServerIndex: 1, &pod.RackID: 1, &pod.DeviceID: 1<<22 | uint32(id)} {
			if *field != 0xFFFFFFFF {
				*field = invented
			}
		}
	}
	for i, device := range c.EIDs {
		for j, eid := range device {
			device[j] = disguiseEID(eid, id, byte(i), byte(j))
		}
	}
}

// disguiseEID keeps only the bits that tell an endpoint's function, die, port and
// plane, in either of the two layouts. An IPv4 address in it is replaced.
func disguiseEID(e ascend.EID, chip, device, index byte) ascend.EID {
	out := ascend.EID{5: e[5], 6: e[6], 7: e[7] & 0xE0, 9: device, 10: index, 11: chip, 14: e[14] & 0x0C, 15: e[15]}
	switch {
	case e[7]&0xC0 == 0xC0 && e[6] != 0xFE: // UB over Ethernet, as of v26.1
		out[6], out[12], out[13], out[14], out[15] = 203, 0, 113, chip+1, 0
	case e[6]&0x03 == 1 && e[7]&0xC0 == 0: // the same, as of v26.0
		out[12], out[13], out[14], out[15] = 203, 0, 113, 2*chip+e[7]>>5+1
	}
	return out
}
