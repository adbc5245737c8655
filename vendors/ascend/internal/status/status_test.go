package status

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"reflect"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/dpu"
	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/ascend/reset"
	"github.com/berth/berth/vendors/ascend/internal/ledger"
	"github.com/berth/berth/vendors/ascend/internal/node"
)

func TestTextFitsATerminalAndCannotSteerIt(t *testing.T) {
	now := time.Now()
	r := Report{
		At: now, Phase: Serving, Driver: Driver{Version: "1\x1b]0;title\a", StuckIn: "read health", StuckSince: now.Add(-3 * time.Minute)},
		Chips: []Chip{{
			Name: "davinci-mini-15", CardID: 32896, PCI: "0000:c1:00.0", Reason: "separated", Why: strings.Repeat("a long story ", 30),
			PolledAt: now.Add(-3 * time.Hour), Holders: []Pod{{"ml", "job\x1b[2J"}, {}}, VNPUs: []VNPU{{"Ascend310P-2c-100-15", "vir02"}},
		}},
		Problems: []Problem{{"Topic", "first\nProblem forged\u009b"}},
	}
	text := r.Text()
	for line := range strings.SplitSeq(text, "\n") {
		if len(line) > width || strings.ContainsFunc(line, unicode.IsControl) || strings.HasPrefix(line, "Problem forged") {
			t.Errorf("bad line %q", line)
		}
	}
	for _, want := range []string{"ml/job?[2J", "not named yet", "Ascend310P-2c-100-15 (vir02)", "separated  3h", `STUCK in "read health"`, "(3m", "NOT LIVE"} {
		if !strings.Contains(text, want) {
			t.Errorf("%q is missing from:\n%s", want, text)
		}
	}
}

func TestRareCausesAreExplained(t *testing.T) {
	faulty := health.Report{Chip: health.Class{Faults: []health.Fault{{Own: ascend.RestartNPU}}}}
	for want, change := range map[string]func(*node.State, *node.Chip){
		"flagged holders-unknown restore the API":   func(s *node.State, _ *node.Chip) { s.Grants = []ledger.Grant{{}} },
		"flagged dpu check":                         func(s *node.State, _ *node.Chip) { s.DPUs.Chips[0] = dpu.Chip{Health: dpu.Unhealthy} },
		"flagged stowed remove the node's label hu": func(_ *node.State, c *node.Chip) { c.LinkStowed = true },
		"unhealthy unlisted see":                    func(_ *node.State, c *node.Chip) { c.Healthy, c.Unlisted = false, true },
		"draining other it returns":                 func(_ *node.State, c *node.Chip) { c.Refusal = "a change of mode" },
		"unhealthy unread see":                      func(_ *node.State, c *node.Chip) { c.Healthy, c.SplitUnknown = false, true },
		"unhealthy fault the plugin will reset it, but has to wait: busy": func(_ *node.State, c *node.Chip) {
			c.Healthy, c.Refusal, c.Report, c.ResetBlocked = false, "fault", faulty, "busy"
		},
		"unhealthy fault reset it by hand": func(s *node.State, c *node.Chip) {
			c.Healthy, c.Refusal, c.Report, s.Resets.Info.ManualResetDevs = false, "fault", faulty, []reset.Entry{{}}
		},
	} {
		s := &node.State{Inventory: ascend.Inventory{Family: ascend.Family910B}, Names: ascend.NamesOf(ascend.Family910B)}
		s.DPUs.Chips = map[ascend.PhysicalID]dpu.Chip{}
		chip := node.Chip{Healthy: true, PolledAt: time.Now()}
		change(s, &chip)
		c := describeChip(s, chip)
		if got := fmt.Sprintf("%s %s %s", c.State, c.Reason, c.Next); !strings.HasPrefix(got, want) || c.Why == "" {
			t.Errorf("got %q because %q, want %q", got, c.Why, want)
		}
	}
}

func TestJSONIsAsDocumented(t *testing.T) {
	page, err := os.ReadFile("../../../../docs/operating.md")
	if err != nil {
		t.Fatal(err)
	}
	_, section, _ := strings.Cut(string(page), "### JSON")
	section, _, _ = strings.Cut(section, "\n## ")
	var walk func(reflect.Type)
	walk = func(typ reflect.Type) {
		if kind := typ.Kind(); kind == reflect.Slice || kind == reflect.Pointer {
			walk(typ.Elem())
		} else if kind == reflect.Struct && typ != reflect.TypeFor[time.Time]() {
			for field := range typ.Fields() {
				name, _, optional := strings.Cut(field.Tag.Get("json"), ",")
				if want := "`" + name + "`" + either(optional, "?", ""); !strings.Contains(section, want) {
					t.Errorf("the page lacks %s of %s", want, typ)
				}
				walk(field.Type)
			}
		}
	}
	walk(reflect.TypeFor[Report]())
	for _, cause := range causes(&node.State{Inventory: ascend.Inventory{Family: ascend.Family910B}}, node.Chip{}) {
		if !strings.Contains(string(page), "| `"+string(cause.reason)+"` |") {
			t.Errorf("the page lacks the reason %s", cause.reason)
		}
	}
}

func TestHealthz(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var verdict error
		handler := Healthz(func() error { return verdict })
		expect := func(caller, method, path string, want int) {
			t.Helper()
			request, answer := httptest.NewRequest(method, path, nil), httptest.NewRecorder()
			request.RemoteAddr = caller
			if handler.ServeHTTP(answer, request); answer.Code != want {
				t.Errorf("%s %s by %s: got %d, want %d", method, path, caller, answer.Code, want)
			}
		}
		expect("192.0.2.1:1", http.MethodPost, "/", http.StatusMethodNotAllowed)
		expect("192.0.2.1:1", http.MethodGet, "/status", http.StatusNotFound)
		for port := range 5 {
			expect(fmt.Sprint("192.0.2.1:", port), http.MethodGet, "/", http.StatusOK)
		}
		expect("192.0.2.1:9", http.MethodGet, "/", http.StatusTooManyRequests)
		expect("192.0.2.2:1", http.MethodGet, "/", http.StatusOK)
		time.Sleep(time.Second)
		verdict = errors.New("stuck")
		expect("192.0.2.1:1", http.MethodGet, "/", http.StatusServiceUnavailable)
		expect("192.0.2.1:1", http.MethodGet, "/", http.StatusTooManyRequests)
	})
}
