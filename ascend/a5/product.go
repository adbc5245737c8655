package a5

import (
	"slices"

	"github.com/berth/berth/ascend"
)

// TopologyEnv is the variable that gives a container [Product.TopologyPath].
const TopologyEnv = "HCCL_TOPO_FILE_PATH"

// CardType is the value of the node annotation cardType.
type CardType string

// The card types.
const (
	Card1P CardType = "300I-Atlas350"
	Card4P CardType = "300I-Atlas350-4p"
)

// Class is a kind of A5 node. It decides which rank levels there are.
type Class string

// The classes.
const (
	ClassCard1P         Class = "1P card"
	ClassCard4P         Class = "4P card"
	ClassPod            Class = "pod"
	ClassSuperPodServer Class = "super-pod server"
	ClassServer         Class = "server"
)

// Product is what an A5 node is. What is not known is empty.
type Product struct {
	// Card is also empty on servers and pods.
	Card  CardType
	Class Class
	// TopologyPath is the driver's topology file, as a container sees it. The file
	// need not exist.
	TopologyPath string
}

// none is the driver's "not set" in the fields of a super pod.
const none = 0xFFFFFFFF

// Super-pod types.
const (
	type8P uint32 = iota
	typePod1D
	typePod2D
	type16P
	type32P
	typeCard1P
	typeCard4P
)

// Identify tells the product. It is zero on other families, and for as long as
// the driver has not told enough.
func Identify(inv ascend.Inventory) Product {
	if inv.Family != ascend.FamilyA5 {
		return Product{}
	}
	return identify(inv.Chips, mainBoard(inv), inv.SuperPod())
}

func identify(chips []ascend.Chip, board ascend.MainBoardID, pod *ascend.SuperPod) Product {
	switch board {
	case 0x68:
		return Product{Card1P, ClassCard1P, topologyPath(typeCard1P)}
	case 0x6C:
		return Product{Card4P, ClassCard4P, topologyPath(typeCard4P)}
	case 0:
		// A card of unknown make must not be taken for a server.
		if slices.ContainsFunc(chips, func(c ascend.Chip) bool { return c.Board >= 0x18 && c.Board <= 0x1C }) {
			return Product{}
		}
	}
	if pod == nil {
		return Product{}
	}
	product := Product{Class: ClassServer, TopologyPath: topologyPath(pod.Type)}
	switch {
	case pod.Type == typePod1D || pod.Type == typePod2D:
		product.Class = ClassPod
	case pod.Type != type16P && pod.Type != type32P && pod.Size != none && pod.ID != none:
		product.Class = ClassSuperPodServer
	}
	return product
}

// mainBoard is that of the first chip that told it, or 0.
func mainBoard(inv ascend.Inventory) ascend.MainBoardID {
	for _, chip := range inv.Chips {
		if chip.MainBoard != 0 && chip.MainBoard != none {
			return chip.MainBoard
		}
	}
	return 0
}

func topologyPath(superPodType uint32) string {
	models := [...]string{
		type8P: "850_1", typePod1D: "950_1", typePod2D: "950_2", type16P: "850_2", type32P: "850_3",
		typeCard1P: "350_1", typeCard4P: "350_3",
	}
	if superPodType >= uint32(len(models)) {
		return ""
	}
	return "/usr/local/Ascend/driver/topo/950/atlas_" + models[superPodType] + ".json"
}
