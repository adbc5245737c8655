package a5

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"github.com/berth/berth/ascend"
)

// eid260 is what an EID means under [LayoutV260].
type eid260 struct {
	// entity, the function entity, selects the level.
	entity           uint16
	usage            bool
	die, port, plane byte
}

func decode260(eid ascend.EID) eid260 {
	e := eid260{
		entity: binary.BigEndian.Uint16(eid[6:]) >> 5 & 0x1F,
		usage:  eid[14]&0x08 != 0,
		die:    eid[14] >> 2 & 1,
		port:   eid[15] >> 3 & 0x0F,
	}
	switch v := eid[15]; {
	case v >= 1 && v <= 144:
		e.plane = (v - 1) / 9 % 2
	case v >= 181 && v <= 212:
		e.plane = (v - 181) / 2 % 2
	}
	return e
}

// addresses260 sorts a chip's EIDs into levels 0 to 2. ports are the chip's, by layer.
func addresses260(class Class, devices [][]ascend.EID, ports [3][]string) [4][]address {
	// lastPort is a die's highest port. Greater numbers stand for groups of ports.
	const lastPort = 8
	var levels [4][]address
	var secondUBoE []address
	for _, eid := range slices.Concat(devices...) {
		e := decode260(eid)
		ub := func(layer int, own ...string) {
			levels[layer] = append(levels[layer], eidAddress(eid, append(own, onDie(ports[layer], e.die)...), fmt.Sprint(e.plane)))
		}
		ip := netip.AddrFrom4([4]byte(eid[12:]))
		switch {
		case class == ClassCard4P:
			if e.entity == 0 && !e.usage && e.port <= lastPort {
				ub(0, portNames(e.die, e.port)...)
			}
		case e.entity == 1 && !e.usage:
			ub(0)
		case e.entity == 0:
			ub(1)
		case e.entity == 3 && class == ClassPod:
			levels[2] = append(levels[2], eidAddress(eid, ports[2], clusterPlane))
		case e.entity == 8 && class != ClassPod:
			levels[2] = append(levels[2], ipAddress(ip, ports[2]...))
		case e.entity == 9 && class != ClassPod:
			secondUBoE = append(secondUBoE, ipAddress(ip, ports[2]...))
		}
	}
	levels[2] = append(levels[2], secondUBoE...)
	return levels
}
