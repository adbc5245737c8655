package a5

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/berth/berth/ascend"
)

// eid261 is what an EID of a server or pod means under [LayoutV261]. A URMA
// device has the die, entity and kind of its first EID.
type eid261 struct {
	die, port, entity byte
	// group marks the EID that stands for several ports.
	group, uboe bool
}

func decode261(eid ascend.EID) eid261 {
	port := eid[5] & 0x3F
	return eid261{die: eid[5] >> 6, port: port, entity: eid[6] & 0x7F, group: port == 0x3F, uboe: eid[7]&0xC0 == 0xC0}
}

// addresses261 sorts a chip's EIDs into levels 0 to 2. No device may be empty.
func addresses261(class Class, board ascend.MainBoardID, chip ascend.PhysicalID, devices [][]ascend.EID) [4][]address {
	var levels [4][]address
	if class != ClassPod {
		levels[0], levels[2] = mesh261(devices, 0), uboe261(devices)
		if board == 0x25 || board == 0x27 {
			levels[1] = groups261(devices, 3, 0, "0", 1, 2, 3, 4, 5, 6, 7, 8)
			levels[1] = levels[1][:min(len(levels[1]), 1)]
		}
		return levels
	}
	// In a pod, one die of a chip carries six uplinks, and the other the mesh and two more.
	uplinkDie, uplinks := byte(0), []byte{0, 1, 2, 3, 4, 5}
	if chip%8 < 4 {
		uplinkDie, uplinks = 1, []byte{0, 1, 2, 3, 5, 6}
	}
	levels[0] = mesh261(devices, uplinkDie)
	if board == 0x03 || board == 0x07 {
		levels[1] = append(groups261(devices, 2, uplinkDie, "0", uplinks...), groups261(devices, 2, 1-uplinkDie, "1", 1, 2)...)
	}
	return levels
}

// mesh261 lists the single ports of the device with the highest entity.
func mesh261(devices [][]ascend.EID, exceptDie byte) []address {
	var best []ascend.EID
	for _, device := range devices {
		d := decode261(device[0])
		if !d.uboe && d.die != exceptDie && (best == nil || d.entity > decode261(best[0]).entity) {
			best = device
		}
	}
	var addresses []address
	for _, eid := range best {
		if e := decode261(eid); !e.group {
			addresses = append(addresses, eidAddress(eid, portNames(e.die, e.port), fmt.Sprint(e.die)))
		}
	}
	return addresses
}

// groups261 lists the group EID of each device with that entity and die.
func groups261(devices [][]ascend.EID, entity, die byte, plane string, ports ...byte) []address {
	var addresses []address
	for _, device := range devices {
		d := decode261(device[0])
		i := slices.IndexFunc(device, func(eid ascend.EID) bool { return decode261(eid).group })
		if i >= 0 && !d.uboe && d.entity == entity && d.die == die {
			addresses = append(addresses, eidAddress(device[i], portNames(die, ports...), plane))
		}
	}
	return addresses
}

func uboe261(devices [][]ascend.EID) []address {
	for _, device := range devices {
		i := slices.IndexFunc(device, func(eid ascend.EID) bool { return eid[6] != 0xFE })
		if i >= 0 && decode261(device[0]).uboe {
			eid := device[i]
			return []address{ipAddress(netip.AddrFrom4([4]byte{eid[6], eid[12], eid[13], eid[14]}), "1/8")}
		}
	}
	return nil
}
