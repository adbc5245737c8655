package a5

import (
	"encoding/hex"
	"encoding/json"
	"fmt"
	"net/netip"

	"github.com/berth/berth/ascend"
)

const (
	// clusterID and clusterPlane name the one network of levels 2 and 3.
	clusterID    = "CLUSTER1"
	clusterPlane = "CLUSTER"
)

// address is an entry of a rank_addr_list.
type address struct {
	Type  string   `json:"addr_type"`
	Addr  string   `json:"addr"`
	Ports []string `json:"ports"`
	Plane string   `json:"plane_id"`
}

// Ports are copied so that none prints as [], not null.

func eidAddress(eid ascend.EID, ports []string, plane string) address {
	return address{"EID", hex.EncodeToString(eid[:]), append([]string{}, ports...), plane}
}

func ipAddress(ip netip.Addr, ports ...string) address {
	family := "IPV4"
	if ip.Is6() {
		family = "IPV6"
	}
	return address{family, ip.String(), append([]string{}, ports...), clusterPlane}
}

func portNames(die byte, numbers ...byte) []string {
	names := make([]string, len(numbers))
	for i, number := range numbers {
		names[i] = fmt.Sprintf("%d/%d", die, number)
	}
	return names
}

// network is what a rank level is on a node. Without an id it is not published.
type network struct{ key, id string }

// networksOf lists a node's rank levels. A level that the class has but whose
// identity is unknown has a key and no id.
func networksOf(class Class, layout Layout, pod ascend.SuperPod, nodeIP netip.Addr) [4]network {
	var ip, superPod string
	if nodeIP.IsValid() {
		ip = nodeIP.String()
	}
	if pod.ID != none {
		superPod = fmt.Sprint(pod.ID)
	}
	within := func(index uint32) string {
		if superPod == "" || index == none {
			return ""
		}
		return fmt.Sprint(superPod, "_", index)
	}
	uboe, roce := network{"UBOE", clusterID}, network{"ROCE", clusterID}
	switch {
	case class == ClassCard4P:
		return [4]network{0: {"UB", ip}, 3: roce}
	case class == ClassPod && layout == LayoutV261:
		return [4]network{0: {"UB", within(pod.ServerIndex)}, 1: {"UB", superPod}, 3: roce}
	case class == ClassPod:
		return [4]network{{"UB", within(pod.RackID)}, {"UB", superPod}, {"UBG", clusterID}, roce}
	case class == ClassSuperPodServer:
		return [4]network{{"UB", within(pod.ServerIndex)}, {"UB", superPod}, uboe, roce}
	case class == ClassServer:
		return [4]network{0: {"UB", ip}, 2: uboe, 3: roce}
	}
	return [4]network{3: roce}
}

// levelList renders the levels that have an identity and an address, or returns nil.
func levelList(networks [4]network, addresses [4][]address) json.RawMessage {
	type element struct {
		Layer     int       `json:"net_layer"`
		Instance  string    `json:"net_instance_id"`
		Type      string    `json:"net_type"`
		Attr      string    `json:"net_attr"`
		Addresses []address `json:"rank_addr_list"`
	}
	type level struct {
		Level int                `json:"level"`
		Info  map[string]element `json:"info"`
	}
	var levels []level
	for i, net := range networks {
		if net.id == "" || len(addresses[i]) == 0 {
			continue
		}
		e := element{Layer: i, Instance: net.id, Type: "CLOS", Addresses: addresses[i]}
		if i == 0 {
			e.Type = "TOPO_FILE_DESC"
		}
		levels = append(levels, level{i, map[string]element{net.key: e}})
	}
	if levels == nil {
		return nil
	}
	text, _ := json.Marshal(levels) // strings and integers cannot fail
	return text
}
