package ascend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"
)

// relistEvery is how often a complete inventory is listed afresh, in case a
// chip came up that the driver did not announce. Init is slow on some cards.
const relistEvery = time.Minute

// Scanner keeps a node's inventory up to date. It is not safe for concurrent use.
type Scanner struct {
	owner *Owner
	last  Inventory
	// relistAt is when to list the chips again; at once while some are missing.
	relistAt time.Time
}

// NewScanner returns a Scanner that knows no chips yet.
func NewScanner(owner *Owner) *Scanner { return &Scanner{owner: owner} }

// Scan returns the inventory as of now. A query that fails leaves what was known
// before and becomes one of the Problems, so a chip once seen never disappears.
// The error is set only while no chip has ever been recognised.
func (s *Scanner) Scan(ctx context.Context, now time.Time) (Inventory, error) {
	next := s.last
	next.Chips, next.Problems = slices.Clone(next.Chips), nil
	pass := scan{ctx: ctx, owner: s.owner, inv: &next}

	relist := next.Family == "" || !now.Before(s.relistAt)
	if relist {
		if pass.list(); len(pass.errs) == 0 {
			s.relistAt = now.Add(relistEvery)
		} else {
			s.relistAt = now
		}
	}
	if relist || len(s.last.Problems) > 0 {
		pass.eachChip(pass.describe)
	}
	if next.Family == "" {
		return Inventory{}, fmt.Errorf("no usable Ascend chip: %w", cmp.Or(errors.Join(pass.errs...), errors.New("the driver lists none")))
	}
	pass.eachChip(pass.partition)
	for _, err := range pass.errs {
		next.Problems = append(next.Problems, err.Error())
	}
	s.last = next
	return next, nil
}

// scan is one pass over the hardware.
type scan struct {
	ctx   context.Context
	owner *Owner
	inv   *Inventory
	errs  []error
}

func (s *scan) eachChip(visit func(*Chip)) {
	for i := range s.inv.Chips {
		if !s.inv.Chips[i].Unlisted {
			visit(&s.inv.Chips[i])
		}
	}
}

func (s *scan) list() {
	listing, err := Call(s.ctx, s.owner, "list chips", func(d Driver) (Listing, error) {
		if err := d.Init(); err != nil {
			return Listing{}, err
		}
		return d.List()
	})
	if err != nil {
		s.errs = append(s.errs, err)
		return
	}
	s.errs = append(s.errs, listing.Missing...)

	known := s.inv.Chips
	var chips []Chip
	for _, addr := range listing.Chips {
		chip := Chip{Address: addr, SplitUnknown: true}
		match := func(c Chip) bool { return c.Physical == chip.Physical }
		identified := ask(s, addr, "physical ID", Driver.PhysicalID, &chip.Physical)
		if !identified {
			match = func(c Chip) bool { return c.Address == addr && !c.Unlisted }
		}
		if i := slices.IndexFunc(known, match); i >= 0 {
			chip = known[i]
			chip.Address, chip.Unlisted = addr, false
		} else if !identified {
			continue
		}
		if slices.ContainsFunc(chips, func(c Chip) bool { return c.Physical == chip.Physical }) {
			s.errs = append(s.errs, fmt.Errorf("logic ID %d: physical ID %d is another chip's too", addr.Logic, chip.Physical))
			continue
		}
		chips = append(chips, chip)
	}
	for i, chip := range known {
		if !slices.ContainsFunc(chips, func(c Chip) bool { return c.Physical == chip.Physical }) {
			chip.Unlisted = true
			chips = slices.Insert(chips, min(i, len(chips)), chip)
			s.errs = append(s.errs, fmt.Errorf("chip %d: the driver no longer lists it", chip.Physical))
		}
	}
	s.inv.Chips = chips
	if s.inv.DriverVersion == "" {
		// Only a label depends on it, and old drivers lack the call.
		s.inv.DriverVersion, _ = Call(s.ctx, s.owner, "read the version", Driver.Version)
	}
}

// describe reads what is not known of a chip yet, and what can change.
func (s *scan) describe(chip *Chip) {
	var info ChipInfo
	if chip.Name == "" && ask(s, chip.Address, "board", optional(Driver.Board), &chip.Board) && ask(s, chip.Address, "model", Driver.ChipInfo, &info) {
		chip.Name, chip.Cores = info.Name, cmp.Or(chip.Cores, info.Cores)
	}
	if s.inv.Family == "" && chip.Name != "" {
		family, err := FamilyOf(chip.Name, chip.Board)
		if err != nil {
			s.errs = append(s.errs, err)
		}
		s.inv.Family = family
	}
	traits := s.inv.Family.Traits()
	askOnce(s, chip.Address, "main board", Driver.MainBoard, &chip.MainBoard)
	if !traits.Is910 {
		askOnce(s, chip.Address, "product", Driver.Product, &chip.Product)
	} else {
		askOnce(s, chip.Address, "HBM size", Driver.HBMSize, &chip.HBM)
	}
	askOnce(s, chip.Address, "PCI address", Driver.PCIAddress, &chip.PCI)
	if traits.SoftShare {
		askOnce(s, chip.Address, "die ID", Driver.DieID, &chip.Die)
	}
	askOnce(s, chip.Address, "super pod", func(d Driver, addr Address) (*SuperPod, error) {
		pod, err := d.SuperPod(addr)
		return &pod, err
	}, &chip.SuperPod)
	// Many chips have no address, and the driver has no one way of saying so.
	addr := chip.Address
	if ip, err := Call(s.ctx, s.owner, "read an IP address", func(d Driver) (netip.Addr, error) { return d.IP(addr) }); err == nil {
		chip.IP = ip
	}
}

func (s *scan) partition(chip *Chip) {
	var split Partition
	chip.SplitStale = len(s.inv.Family.Traits().Templates) > 0 && !ask(s, chip.Address, "vNPUs", optional(Driver.Partition), &split)
	if !chip.SplitStale {
		chip.VNPUs, chip.SplitUnknown, chip.Cores = split.VNPUs, false, cmp.Or(split.Cores, chip.Cores)
	}
}

// ask stores the answer to a query in result, or notes the failure.
func ask[T any](s *scan, addr Address, what string, query func(Driver, Address) (T, error), result *T) bool {
	answer, err := Call(s.ctx, s.owner, "read the "+what, func(d Driver) (T, error) { return query(d, addr) })
	if err != nil {
		s.errs = append(s.errs, fmt.Errorf("logic ID %d: %w", addr.Logic, err))
		return false
	}
	*result = answer
	return true
}

// askOnce asks for a fact that never changes and that not every chip has.
func askOnce[T comparable](s *scan, addr Address, what string, query func(Driver, Address) (T, error), result *T) {
	if *result == *new(T) {
		ask(s, addr, what, optional(query), result)
	}
}

// optional turns "not supported" into the zero answer.
func optional[T any](query func(Driver, Address) (T, error)) func(Driver, Address) (T, error) {
	return func(d Driver, addr Address) (T, error) {
		answer, err := query(d, addr)
		if IsUnsupported(err) {
			return *new(T), nil
		}
		return answer, err
	}
}
