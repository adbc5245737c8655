package a5

import (
	"encoding/hex"
	"encoding/json"
	"net/netip"
	"slices"
	"testing"

	"github.com/berth/berth/ascend"
)

func TestOldLayoutFields(t *testing.T) {
	for text, want := range map[string]eid260{
		"000000000000000000100000dfdf0028": {port: 5},
		"000000000000002000100000df00040a": {entity: 1, die: 1, port: 1, plane: 1},
		"000000000000002000100000df000802": {entity: 1, usage: true},
		"000000000000000000100000df0004b7": {die: 1, port: 6, plane: 1},
		"000000000000006000100000df0000c1": {entity: 3, port: 8},
	} {
		eid, _ := hex.DecodeString(text)
		if got := decode260(ascend.EID(eid)); got != want {
			t.Errorf("%s: got %+v, want %+v", text, got, want)
		}
	}
}

func TestOldLayoutPlaneBoundaries(t *testing.T) {
	for plane, values := range [][]byte{{0x00, 0x09, 0x91, 0xb4, 0xb5, 0xd5}, {0x0a, 0x90, 0xb7, 0xd4}} {
		for _, last := range values {
			if got := decode260(ascend.EID{15: last}).plane; int(got) != plane {
				t.Errorf("%#x is on plane %d, want %d", last, got, plane)
			}
		}
	}
}

func FuzzTopology(f *testing.F) {
	f.Add([]byte(`{"edge_list":[{"net_layer":1,"link_type":"PEER2NET","local_a":0,"local_a_ports":["0/1","0/1","d2h"]}]}`))
	f.Add([]byte(`{"edge_list":[null,{"net_layer":-1},{"net_layer":2,"local_a_ports":null}]}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		parsed, err := parseTopology(text)
		if err != nil {
			return
		}
		if !json.Valid(text) {
			t.Fatal("accepted a file that is not JSON")
		}
		for _, layers := range parsed.ports {
			for _, ports := range layers {
				if len(ports) > portLimit || len(slices.Compact(slices.Sorted(slices.Values(ports)))) != len(ports) {
					t.Fatalf("too many or repeated ports: %q", ports)
				}
			}
		}
	})
}

// The operator needs each level to have exactly one key and some addresses.
func FuzzEIDs(f *testing.F) {
	f.Add([]byte("\x00\x00\x00\x00\x00\x47\x02\x00\x00\x10\x00\x00\xdf\x00\x00\x01"))
	f.Add([]byte("\x00\x00\x00\x00\x00\x00\x00\x20\x00\x10\x00\x00\xdf\x00\x04\x0a"))
	f.Fuzz(func(t *testing.T, data []byte) {
		var devices [][]ascend.EID
		for ; len(data) >= 16; data = data[16:] {
			if devices == nil || data[0]%2 == 0 {
				devices = append(devices, nil)
			}
			devices[len(devices)-1] = append(devices[len(devices)-1], ascend.EID(data))
		}
		for _, class := range []Class{ClassCard4P, ClassPod, ClassSuperPodServer, ClassServer} {
			networks := networksOf(class, LayoutV260, ascend.SuperPod{}, netip.IPv6Loopback())
			for _, addresses := range [][4][]address{
				addresses260(class, devices, [3][]string{}), addresses261(class, 0x07, 0, devices), addresses261(class, 0x27, 4, devices),
			} {
				list := levelList(networks, addresses)
				if list == nil {
					continue
				}
				var levels []struct {
					Info map[string]struct {
						Addresses []address `json:"rank_addr_list"`
					}
				}
				if err := json.Unmarshal(list, &levels); err != nil {
					t.Fatal(err)
				}
				for _, level := range levels {
					for key, element := range level.Info {
						nullPorts := slices.ContainsFunc(element.Addresses, func(a address) bool { return a.Ports == nil })
						if key == "" || len(level.Info) != 1 || len(element.Addresses) == 0 || nullPorts {
							t.Fatalf("malformed level in %s", list)
						}
					}
				}
			}
		}
	})
}
