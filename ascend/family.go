package ascend

import (
	"fmt"
	"regexp"
	"slices"
)

// Family is a generation of chips, under MindCluster's type string. All chips
// of a node are of one family.
type Family string

// The families.
const (
	Family310  Family = "Ascend310"
	Family310B Family = "Ascend310B"
	Family310P Family = "Ascend310P"
	Family910  Family = "Ascend910"
	Family910B Family = "Ascend910B"
	FamilyA3   Family = "Ascend910A3"
	FamilyA5   Family = "Ascend910A5"
)

// Product is the name of a card or module, as the driver gives it.
type Product string

// The products that are treated specially.
const (
	Product300IDuo Product = "Atlas 300I Duo"
	Product300IPro Product = "Atlas 300I Pro"
	Product300V    Product = "Atlas 300V"
	Product300VPro Product = "Atlas 300V Pro"
	Product200ISoC Product = "Atlas 200I SoC A1"
)

// Traits are the ways in which families differ.
type Traits struct {
	// Base is the stem of resource and device names.
	Base string
	// Is910 marks the training families. They send fault events, and have a
	// network state and HBM.
	Is910 bool
	// RoCE chips have a link whose state hccn_tool reports.
	RoCE bool
	// Switches are present on the main board, and report faults of their own.
	Switches bool
	// SuperPods may be formed of such nodes.
	SuperPods bool
	// LogicNumbers means that device nodes, ASCEND_VISIBLE_DEVICES and Volcano's
	// annotation number chips by logic ID, not by physical ID.
	LogicNumbers bool
	// Templates are the vNPU sizes. Without any, chips cannot be split.
	Templates []Template
	// DynamicVNPU allows vNPUs to be created on demand.
	DynamicVNPU bool
	// Replicas allows a chip to be advertised several times.
	Replicas bool
	// SoftShare allows a chip to be shared by quota.
	SoftShare bool
}

// Traits returns the family's row of the table. That of an unknown family is zero.
func (f Family) Traits() Traits {
	switch f {
	case Family310:
		return Traits{Base: "Ascend310"}
	case Family310B:
		return Traits{Base: "Ascend310", Replicas: true}
	case Family310P:
		return Traits{
			Base: "Ascend310P", Replicas: true, DynamicVNPU: true,
			Templates: []Template{"vir01", "vir02", "vir02_1c", "vir04", "vir04_3c", "vir04_3c_ndvpp", "vir04_4c_dvpp"},
		}
	case Family910:
		return Traits{
			Base: "Ascend910", Is910: true, RoCE: true,
			Templates: []Template{"vir01", "vir02", "vir04", "vir08", "vir16"},
		}
	case Family910B:
		return Traits{
			Base: "Ascend910", Is910: true, RoCE: true, DynamicVNPU: true, SoftShare: true,
			Templates: []Template{
				"vir03_1c_8g", "vir05_1c_8g", "vir05_1c_16g", "vir06_1c_16g", "vir10_3c_16g",
				"vir10_3c_16g_nm", "vir10_4c_16g_m", "vir10_3c_32g", "vir12_3c_32g",
			},
		}
	case FamilyA3:
		return Traits{
			Base: "Ascend910", Is910: true, RoCE: true, Switches: true, SuperPods: true, DynamicVNPU: true, SoftShare: true,
			Templates: []Template{"vir05_1c_16g", "vir06_1c_16g", "vir10_3c_32g", "vir12_3c_32g"},
		}
	case FamilyA5:
		return Traits{Base: "npu", Is910: true, SuperPods: true, LogicNumbers: true, SoftShare: true}
	}
	return Traits{}
}

// FamilyOf tells the family from a chip's name and board.
func FamilyOf(chipName string, board BoardID) (Family, error) {
	// An A3 is two 910B dies and calls itself that, so only the board gives it away.
	if slices.Contains([]BoardID{0xb0, 0xb1, 0xb2, 0xb3, 0xb4, 0x81, 0x83, 0xd1, 0xd3}, board) {
		return FamilyA3, nil
	}
	for _, row := range []struct {
		pattern string
		family  Family
	}{
		{`^Ascend950`, FamilyA5},
		{`^(310P|I2)`, Family310P},
		{`310B`, Family310B},
		{`310`, Family310},
		{`^(910B|A2G)\d`, Family910B},
		{`^910`, Family910},
	} {
		if regexp.MustCompile(row.pattern).MatchString(chipName) {
			return row.family, nil
		}
	}
	return "", fmt.Errorf("chip %q on board %#x is of no known family", chipName, uint32(board))
}
