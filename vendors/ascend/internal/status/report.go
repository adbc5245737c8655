// Package status describes a running plugin to its operator, and carries the
// operator's orders to it, over a Unix socket.
package status

import (
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/framework"
)

// Report is the plugin at one moment. Its JSON form is a promise to scripts:
// fields and keywords may be added, but none may change or go.
type Report struct {
	At    time.Time `json:"at"`
	Phase Phase     `json:"phase"`
	// Why says what the plugin is waiting for, or why it is not live or ready.
	Why       string        `json:"why,omitempty"`
	Live      bool          `json:"live"`
	Ready     bool          `json:"ready"`
	Family    ascend.Family `json:"family,omitempty"`
	Chips     []Chip        `json:"chips"`
	Resources []Resource    `json:"resources"`
	Driver    Driver        `json:"driver"`

	// These are left out until the chips are served.
	FaultTables map[health.Document]health.Origin `json:"faultTables,omitempty"`
	StateFile   *StateFile                        `json:"stateFile,omitempty"`
	API         *API                              `json:"api,omitempty"`
	Resets      *Resets                           `json:"resets,omitempty"`

	Problems []Problem `json:"problems"`
}

// Phase is how far the plugin has come.
type Phase string

// The phases.
const (
	WaitingForPlugin Phase = "waiting-for-plugin"
	WaitingForDriver Phase = "waiting-for-driver"
	// Idle is WaitingForDriver on a node that has no NPUs.
	Idle     Phase = "idle"
	Starting Phase = "starting"
	Serving  Phase = "serving"
)

// Chip is one chip, and what is said of it.
type Chip struct {
	Name       ascend.DeviceName `json:"name"`
	PhysicalID ascend.PhysicalID `json:"physicalID"`
	LogicID    ascend.LogicID    `json:"logicID"`
	CardID     ascend.CardID     `json:"cardID"`
	Slot       ascend.CardSlot   `json:"slot"`
	PCI        ascend.PCIAddress `json:"pci,omitempty"`
	Model      string            `json:"model,omitempty"`

	// Healthy is what the kubelet is told.
	Healthy bool      `json:"healthy"`
	State   ChipState `json:"state"`
	// Reason is the foremost of the causes that Why lists, and Next its remedy.
	Reason   Reason    `json:"reason,omitempty"`
	Why      string    `json:"why,omitempty"`
	Next     string    `json:"next,omitempty"`
	Since    time.Time `json:"since"`
	PolledAt time.Time `json:"polledAt,omitzero"`

	Holders []Pod   `json:"holders"`
	VNPUs   []VNPU  `json:"vnpus"`
	Faults  []Fault `json:"faults"`
}

// ChipState says whether a new pod can have a chip.
type ChipState string

// The states of a chip.
const (
	Free  ChipState = "free"
	InUse ChipState = "in-use"
	// Flagged is an idle chip that the kubelet would give out, but of which the
	// ConfigMap warns the scheduler.
	Flagged ChipState = "flagged"
	// Draining is a chip that is left to its present job, and takes no other.
	Draining  ChipState = "draining"
	Unhealthy ChipState = "unhealthy"
)

// Reason is a keyword for what is wrong with a chip.
type Reason string

// Pod holds a chip. Both names are empty until the kubelet has told them.
type Pod struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

// VNPU is a part of a chip.
type VNPU struct {
	Name     ascend.DeviceName `json:"name"`
	Template ascend.Template   `json:"template"`
}

// Fault is a code that stands, or whose escalation does.
type Fault struct {
	Code  string       `json:"code"`
	Level ascend.Level `json:"level"`
	Since time.Time    `json:"since"`
}

// Resource is one that the plugin offers to the kubelet.
type Resource struct {
	Name       framework.ResourceName `json:"name"`
	Registered bool                   `json:"registered"`
}

// Driver is the state of the driver.
type Driver struct {
	Version    string    `json:"version,omitempty"`
	Simulated  bool      `json:"simulated"`
	StuckIn    string    `json:"stuckIn,omitempty"`
	StuckSince time.Time `json:"stuckSince,omitzero"`
}

// StateFile tells whether records outlive a restart.
type StateFile struct {
	Dir      string `json:"dir"`
	Writable bool   `json:"writable"`
}

// API is the state of the link to the API server.
type API struct {
	Configured    bool   `json:"configured"`
	Away          bool   `json:"away"`
	PendingWrites int    `json:"pendingWrites"`
	DroppedEvents uint64 `json:"droppedEvents"`
}

// Resets are the outcomes of this process's resets.
type Resets struct {
	Cured  int `json:"cured"`
	Failed int `json:"failed"`
}

// Problem is something other than a chip that does not work.
type Problem struct {
	Topic string `json:"topic"`
	Text  string `json:"text"`
}
