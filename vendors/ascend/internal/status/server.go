package status

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/sirupsen/logrus"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/vendors/ascend/internal/node"
)

const (
	// maxReason bounds, in characters, a text that goes into logs and pods' statuses.
	maxReason  = 200
	maxRequest = 16 << 10
)

// Plugin is what the socket asks.
type Plugin interface {
	Report() Report
	// Live and Ready return nil, or why not.
	Live() error
	Ready() error
	// Node is nil until the chips are served.
	Node() *node.Node
}

// Simulator is a driver whose chips can be given faults.
type Simulator interface {
	Raise(ascend.PhysicalID, sim.Fault)
	Clear(ascend.PhysicalID, ascend.FaultCode)
}

type server struct {
	plugin    Plugin
	simulator Simulator
	log       logrus.FieldLogger
}

// order is a request about one chip.
type order struct {
	node *node.Node
	chip node.Chip
	name ascend.DeviceName
	form url.Values
}

// Handler answers a [Client]. simulator is nil on real hardware. Since it takes
// orders, it must not be served over TCP.
func Handler(plugin Plugin, simulator Simulator, log logrus.FieldLogger) http.Handler {
	s := server{plugin, simulator, log}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /status", func(w http.ResponseWriter, _ *http.Request) { _ = json.NewEncoder(w).Encode(plugin.Report()) })
	mux.HandleFunc("GET /live", func(w http.ResponseWriter, _ *http.Request) { answer(w, "live", plugin.Live()) })
	mux.HandleFunc("GET /ready", func(w http.ResponseWriter, _ *http.Request) { answer(w, "ready", plugin.Ready()) })
	mux.Handle("POST /cordon", s.obey(cordon))
	mux.Handle("POST /uncordon", s.obey(uncordon))
	mux.Handle("POST /raise", s.obey(s.raise))
	mux.Handle("POST /clear", s.obey(s.clear))
	return http.MaxBytesHandler(mux, maxRequest)
}

func answer(w http.ResponseWriter, text string, err error) {
	if err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	fmt.Fprint(w, text)
}

func (s server) obey(do func(context.Context, order) (string, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		o, err := s.read(r)
		if err != nil {
			answer(w, "", err)
			return
		}
		outcome, err := do(r.Context(), o)
		if err == nil || errors.Is(err, node.ErrNotSaved) {
			s.log.WithField("chip", o.name).Infof("On an operator's order: %s", outcome)
		}
		answer(w, outcome, err)
	}
}

func (s server) read(r *http.Request) (order, error) {
	if err := r.ParseForm(); err != nil {
		return order{}, fmt.Errorf("the arguments cannot be read: %w", err)
	}
	n := s.plugin.Node()
	if n == nil {
		return order{}, fmt.Errorf("the plugin serves no chips yet: it is %s", s.plugin.Report().Phase)
	}
	state, wanted := n.State(), r.PostForm.Get("chip")
	var names []string
	for _, chip := range state.Chips {
		name := state.Names.Chip(chip.Physical)
		if string(name) == wanted {
			return order{n, chip, name, r.PostForm}, nil
		}
		names = append(names, string(name))
	}
	return order{}, fmt.Errorf("this node has no chip %.80q, only %s", wanted, strings.Join(names, ", "))
}

func cordon(ctx context.Context, o order) (string, error) {
	reason := cmp.Or(strings.TrimSpace(o.form.Get("reason")), "no reason was given")
	if utf8.RuneCountInString(reason) > maxReason || reason != printable(reason) {
		return "", fmt.Errorf("the reason must be one line of printable UTF-8, of at most %d characters", maxReason)
	}
	err := o.node.Cordon(ctx, o.chip.Physical, reason)
	outcome := fmt.Sprintf("%s is cordoned", o.name)
	if chip, _ := o.node.State().Chip(o.chip.Physical); chip.Healthy {
		outcome += ", and is left to its present job"
	}
	return outcome, err
}

func uncordon(ctx context.Context, o order) (string, error) {
	err := o.node.Uncordon(ctx, o.chip.Physical)
	outcome := fmt.Sprintf("%s is uncordoned", o.name)
	if o.chip.Cordon == nil && !o.chip.Report.Separated {
		outcome = fmt.Sprintf("%s was neither cordoned nor separated", o.name)
	}
	state := o.node.State()
	chip, _ := state.Chip(o.chip.Physical)
	if why := describeChip(state, chip).Why; why != "" {
		outcome += ", but is still held back: " + why
	}
	return outcome, err
}

func (s server) raise(_ context.Context, o order) (string, error) {
	code, err := s.code(o)
	if err != nil {
		return "", err
	}
	// They are in the driver's order.
	severities := []string{"notice", "minor", "major", "critical"}
	severity := slices.Index(severities, o.form.Get("severity"))
	if severity < 0 {
		return "", fmt.Errorf("the severity is %.80q, but must be one of %s", o.form.Get("severity"), strings.Join(severities, ", "))
	}
	s.simulator.Raise(o.chip.Physical, sim.Fault{Code: code, Severity: ascend.Severity(severity)})
	return fmt.Sprintf("%s has the simulated fault %s", o.name, code), nil
}

func (s server) clear(_ context.Context, o order) (string, error) {
	code, err := s.code(o)
	if err != nil {
		return "", err
	}
	s.simulator.Clear(o.chip.Physical, code)
	return fmt.Sprintf("%s is without the simulated fault %s", o.name, code), nil
}

func (s server) code(o order) (ascend.FaultCode, error) {
	if s.simulator == nil {
		return 0, errors.New("faults can be raised and cleared only on a node that runs with --simulate")
	}
	text := o.form.Get("code")
	code, err := strconv.ParseUint(strings.TrimPrefix(strings.ToLower(text), "0x"), 16, 32)
	if err != nil || code == 0 {
		return 0, fmt.Errorf("the fault code is %.80q, but must be up to 8 hex digits and not zero, as in 80E18402", text)
	}
	return ascend.FaultCode(code), nil
}
