package dcmitest

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
)

// session is one connection of a library.
type session struct {
	conn    net.Conn
	turn    sync.Mutex // keeps events behind the reply to the subscription
	node    *sim.Driver
	profile sim.Profile

	// Where the C interface needs several calls for one of the simulator's, the
	// first is passed on and the rest are answered from its result.
	listing   ascend.Listing
	partition ascend.Partition
	eids      [][]ascend.EID
}

type words = []uint32

func one[T ~int32 | ~uint32 | ~uint8](value T, err error) (words, error) {
	return words{uint32(value)}, err
}

func either(condition bool, yes, no uint32) words {
	if condition {
		return words{yes}
	}
	return words{no}
}

func wide(value uint64) words { return words{uint32(value), uint32(value >> 32)} }

func spell[T ~string | ~[]byte](text T) (w words) {
	for _, b := range []byte(text) {
		w = append(w, uint32(b))
	}
	return w
}

// scan reads the hex numbers of a PCI address or die ID.
func scan[T ~string](text T, err error) (words, error) {
	var w words
	for _, field := range strings.FieldsFunc(string(text), func(r rune) bool { return strings.ContainsRune(":.-", r) }) {
		var value uint32
		if _, err := fmt.Sscanf(field, "%x", &value); err != nil {
			return nil, err
		}
		w = append(w, value)
	}
	return w, err
}

func (c *session) a5() bool { return c.profile.Family == ascend.FamilyA5 }

// address holds the IDs that the family's interface goes by, which are all that the simulator reads.
func (c *session) address(first, second int32) ascend.Address {
	if c.a5() {
		return ascend.Address{Logic: ascend.LogicID(first)}
	}
	return ascend.Address{Card: ascend.CardID(first), Slot: ascend.CardSlot(second)}
}

// answer serves a call. A function on a chip has the chip in its first two arguments.
func (c *session) answer(symbol string, req request) (words, error) {
	if strings.HasPrefix(symbol, "lq_") {
		return c.answerSwitch(symbol, int(req.Args[0]))
	}
	if strings.HasPrefix(symbol, "dcmiv2_") != c.a5() {
		return nil, ascend.StatusUnsupported
	}
	node, chip, arg := c.node, c.address(req.Args[0], req.Args[1]), req.Args[2]
	switch symbol {
	case "dcmi_init", "dcmiv2_init":
		return nil, node.Init()
	case "dcmi_get_dcmi_version", "dcmiv2_get_dcmi_version":
		version, err := node.Version()
		return spell(version), err
	case "dcmi_get_card_list", "dcmiv2_get_device_list":
		return c.list()
	case "dcmiv2_get_all_device_count":
		return words{uint32(len(c.profile.Chips))}, nil
	case "dcmi_get_device_num_in_card":
		others := func(o sim.Chip) bool { return o.Card != chip.Card }
		return words{uint32(len(slices.DeleteFunc(slices.Clone(c.profile.Chips), others)))}, nil
	case "dcmi_get_device_logic_id":
		for _, listed := range c.listing.Chips {
			if listed.Card == chip.Card && listed.Slot == chip.Slot {
				return one(listed.Logic, nil)
			}
		}
		return nil, ascend.StatusNotReady
	case "dcmi_get_device_phyid_from_logicid", "dcmiv2_get_chip_phy_id_by_dev_id":
		return one(node.PhysicalID(ascend.Address{Logic: ascend.LogicID(req.Args[0])}))
	case "dcmi_get_device_type", "dcmiv2_get_device_type":
		return words{0}, nil
	case "dcmi_get_device_chip_info", "dcmi_get_device_chip_info_v2", "dcmiv2_get_device_chip_info":
		info, err := node.ChipInfo(chip)
		return append(words{uint32(info.Cores)}, spell(info.Name)...), err
	case "dcmi_get_product_type":
		product, err := node.Product(chip)
		return spell(product), err
	case "dcmi_get_device_board_info", "dcmiv2_get_device_board_info":
		board, err := node.Board(chip)
		return words{uint32(board), 0xAA, 0xAA, 0xAA}, err
	case "dcmi_get_mainboard_id", "dcmiv2_get_mainboard_id":
		return one(node.MainBoard(chip))
	case "dcmi_get_device_die_v2", "dcmiv2_get_device_die_id":
		if uint32(arg) != either(c.a5(), 2, 1)[0] {
			return nil, ascend.StatusBadParameter
		}
		return scan(node.DieID(chip))
	case "dcmi_get_device_hbm_info", "dcmiv2_get_device_hbm_info":
		size, err := node.HBMSize(chip)
		return wide(size), err
	case "dcmi_get_device_ip", "dcmiv2_get_device_ip":
		ip, err := node.IP(chip)
		if err == nil && ip.Is6() != (arg == 1) {
			err = ascend.StatusNotConfigured
		}
		return spell(ip.AsSlice()), err
	case "dcmi_get_device_pcie_info_v2", "dcmiv2_get_device_pcie_info":
		return scan(node.PCIAddress(chip))
	case "dcmi_get_affinity_cpu_info_by_device_id", "dcmiv2_get_affinity_cpu_info_by_dev_id":
		cpus, err := node.CPUAffinity(chip)
		return spell(cpus), err
	case "dcmi_get_topo_info_by_device_id", "dcmiv2_get_topo_info_by_device_id":
		return one(node.Link(chip, c.address(req.Args[2], req.Args[3])))
	case "dcmi_get_device_info", "dcmiv2_get_device_info":
		return c.deviceInfo(chip, arg, req.Args[3], ascend.VNPUID(req.Args[4]))
	case "dcmiv2_get_urma_device_cnt":
		var err error
		c.eids, err = node.EIDs(chip)
		return words{uint32(len(c.eids))}, err
	case "dcmiv2_get_eid_list_by_urma_dev_index":
		if int(arg) >= len(c.eids) {
			return nil, ascend.StatusBadParameter
		}
		return counted(c.eids[arg], func(eid ascend.EID) words { return spell(eid[:]) }), nil

	case "dcmi_get_device_health", "dcmiv2_get_device_health":
		return one(node.Health(chip))
	case "dcmi_get_device_errorcode_v2", "dcmiv2_get_device_error_code_list":
		codes, err := node.FaultCodes(chip)
		return counted(codes[:min(len(codes), int(arg))], func(code ascend.FaultCode) words { return words{uint32(code)} }), err
	case "dcmi_subscribe_fault_event", "dcmiv2_subscribe_fault_event":
		if chip != c.address(-1, -1) {
			return nil, ascend.StatusBadParameter
		}
		return nil, node.Subscribe(func(e ascend.Event) {
			c.sendEvent(uint32(e.Code), uint32(e.Chip), uint32(e.Severity), uint32(e.Assertion))
		})

	case "dcmi_create_vdevice":
		vnpu, err := node.CreateVNPU(chip, ascend.Template(cString(req.Text[:])))
		return words{uint32(vnpu.ID), uint32(vnpu.Group)}, err
	case "dcmi_set_destroy_vdevice":
		return nil, node.DestroyVNPU(chip, ascend.VNPUID(arg))
	case "dcmi_get_device_share_enable":
		shared, err := node.ShareMode(chip)
		return either(shared, 1, 0), err
	case "dcmi_set_multi_die_policy":
		return nil, node.SetSingleDie(req.Args[0] == 1)

	case "dcmi_get_device_resource_info", "dcmiv2_get_device_proc_mem_info":
		processes, err := node.Processes(chip)
		return counted(processes[:min(len(processes), 64)], func(p ascend.Process) words {
			return append(words{uint32(p.PID)}, wide(p.Memory)...)
		}), err
	case "dcmi_get_netdev_brother_device":
		card, ok, err := node.Partner(chip)
		return either(ok, uint32(card), 0xFFFFFFFF), err
	case "dcmi_set_device_reset", "dcmiv2_reset_device":
		return nil, node.Reset(chip, ascend.ResetChannel(arg))
	case "dcmi_get_device_outband_channel_state", "dcmiv2_get_device_outband_channel_state":
		ready, err := node.OutOfBandReady(chip)
		return either(ready, 1, 0), err
	case "dcmi_pre_reset_soc", "dcmi_set_device_pre_reset", "dcmiv2_pre_reset_device":
		return nil, node.PreReset(chip)
	case "dcmi_rescan_soc", "dcmiv2_rescan_device":
		return nil, node.Rescan(chip)
	case "dcmi_get_device_boot_status", "dcmiv2_get_device_boot_status":
		booted, err := node.Booted(chip)
		return either(booted, 16, 3), err // 3 is only the operating system
	}
	return nil, ascend.StatusUnsupported
}

func counted[T any](list []T, encode func(T) words) words {
	w := words{uint32(len(list))}
	for _, item := range list {
		w = append(w, encode(item)...)
	}
	return w
}

// list gives logic IDs on an A5, and otherwise cards, with -1 for each chip of
// a card that has not come up.
func (c *session) list() (_ words, err error) {
	if c.listing, err = c.node.List(); err != nil {
		return nil, err
	}
	if c.a5() {
		return counted(c.listing.Chips, func(a ascend.Address) words { return words{uint32(a.Logic)} }), nil
	}
	var cards []ascend.CardID
	for _, chip := range c.profile.Chips {
		if !slices.ContainsFunc(c.listing.Chips, func(a ascend.Address) bool { return a.Card == chip.Card }) {
			cards = append(cards, -1)
		} else if !slices.Contains(cards, chip.Card) {
			cards = append(cards, chip.Card)
		}
	}
	return counted(cards, func(card ascend.CardID) words { return words{uint32(card)} }), nil
}

func (c *session) deviceInfo(chip ascend.Address, main, sub int32, id ascend.VNPUID) (_ words, err error) {
	switch {
	case main == 12:
		pod, err := c.node.SuperPod(chip)
		return words{pod.DeviceID, pod.Size, pod.ID, pod.ServerIndex, pod.RackID, pod.Type}, err
	case sub == 1:
		c.partition, err = c.node.Partition(chip)
		ids := counted(c.partition.VNPUs, func(v ascend.VNPU) words { return words{uint32(v.ID)} })
		return append(words{uint32(c.partition.Cores)}, ids...), err
	}
	for _, vnpu := range c.partition.VNPUs {
		if vnpu.ID == id {
			return append(words{uint32(vnpu.Group), uint32(vnpu.Cores)}, spell(vnpu.Template)...), nil
		}
	}
	return nil, ascend.StatusBadParameter
}

func (c *session) answerSwitch(symbol string, capacity int) (words, error) {
	switch symbol {
	case "lq_dcmi_subscribe_fault_event":
		return nil, c.node.SubscribeSwitch(func(e ascend.SwitchEvent) { c.sendEvent(switchWords(e)...) })
	case "lq_dcmi_get_fault_info":
		faults, err := c.node.SwitchFaults()
		return counted(faults[:min(len(faults), capacity)], switchWords), err
	}
	return nil, nil
}

func switchWords(e ascend.SwitchEvent) words {
	var raised uint64
	if !e.RaisedAt.IsZero() {
		raised = uint64(e.RaisedAt.UnixMilli())
	}
	return append(words{
		e.Type, e.Subtype, uint32(e.PeerDevice), uint32(e.PeerPort), uint32(e.Chip), uint32(e.Port),
		uint32(e.Severity), uint32(e.Assertion),
	}, wide(raised)...)
}
