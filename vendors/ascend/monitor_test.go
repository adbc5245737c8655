package ascend

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/ascend"
	"github.com/berth/berth/ascend/reset"
	"github.com/berth/berth/ascend/sim"
	"github.com/berth/berth/test/apitest"
	"github.com/berth/berth/vendors/ascend/internal/node"
	"github.com/berth/berth/vendors/ascend/internal/status"
)

func (r *rig) awaitReport(what string, ok func(status.Report) bool) (report status.Report) {
	r.t.Helper()
	defer func() {
		if r.t.Failed() {
			r.t.Logf("the last status:\n%s", report.Text())
		}
	}()
	r.eventually("the status to show "+what, func() bool {
		var err error
		report, err = NewClient(r.opts).Status(r.t.Context())
		return err == nil && ok(report)
	})
	return report
}

// awaitStates waits for each chip's state and reason, as in "free draining/cordoned".
func (r *rig) awaitStates(want string) status.Report {
	r.t.Helper()
	return r.awaitReport(want, func(report status.Report) bool {
		var states []string
		for _, chip := range report.Chips {
			states = append(states, strings.TrimSuffix(fmt.Sprintf("%s/%s", chip.State, chip.Reason), "/"))
		}
		return strings.Join(states, " ") == want
	})
}

// get fetches a page from the server that the log names.
func (r *rig) get(server, path string) (int, string) {
	r.t.Helper()
	r.awaitLog("Serving " + server)
	address := regexp.MustCompile(`Serving ` + server + ` address=(\S+)`).FindStringSubmatch(r.logs.tail(1 << 20))[1]
	request, err := http.NewRequestWithContext(r.ctx(), http.MethodGet, "http://"+address+path, nil)
	must(r.t, err)
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	must(r.t, err)
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	must(r.t, err)
	return response.StatusCode, string(page)
}

func TestStatusAgreesWithTheKubeletAndTheConfigMap(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B").withAPI()
	r.opts.HoldRecovered, r.opts.LinkDownTimeout = true, time.Second
	r.write("config/faultCustomization.json", twiceSeparates)
	r.write("host/usr/local/Ascend/driver/tools/hccn_tool", "#!/bin/sh\ncase $2 in 7) echo link status: DOWN;; *) echo link status: UP;; esac\n")
	r.start(res910)
	r.flap(1)
	r.flap(6)
	r.raise(6, codeRequest)
	r.run("job", nil, taking(res910, ids910(2, 3)...))
	r.raise(2, codePreSeparate)
	for _, chip := range []string{"Ascend910-3", "Ascend910-4"} {
		_, err := NewClient(r.opts).Cordon(r.ctx(), chip, "noisy")
		must(t, err)
	}
	r.raise(5, codeSeparate)
	r.chips.Drop(0)

	report := r.awaitStates("unhealthy/lost flagged/stowed draining/fault draining/cordoned unhealthy/cordoned unhealthy/fault unhealthy/separated flagged/link")
	r.awaitUnhealthy(res910, ids910(0, 4, 5, 6)...)
	r.awaitPublished(res910+"-Unhealthy", joined(ids910(0, 4, 5, 6)))
	r.awaitPublished(res910+"-Recovering", joined(ids910(2, 3)))
	r.awaitPublished(res910+"-NetworkUnhealthy", "Ascend910-7")
	r.awaitPublished(res910, "Ascend910-7")
	for _, chip := range report.Chips {
		if chip.Why == "" || chip.Next == "" || chip.Healthy == (chip.State == status.Unhealthy) {
			t.Errorf("got %+v", chip)
		}
	}
	equal(t, "live and ready", report.Live && report.Ready, true)
}

func TestChipsThatAppearLateOrCannotBeReadAreExplained(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B")
	r.opts.WaitForNPUs, r.opts.StartTimeout = true, time.Nanosecond
	undo := r.chips.Fail(sim.CallInit, sim.AllChips, ascend.StatusInternal)
	r.chips.Fail(sim.CallFaultCodes, 1, ascend.StatusInternal)
	r.chips.Fail(sim.CallHealth, 1, ascend.StatusInternal)
	r.launch()
	r.awaitReport("an idle plugin", func(s status.Report) bool { return s.Phase == status.Idle && s.Live && s.Ready })
	undo()
	r.awaitUnhealthy(res910, ids910(1)...)
	r.run("job", nil, taking(res910, ids910(2)...))
	r.awaitStates("free unhealthy/unread in-use free free free free free")
}

func TestPluginThatWaitsForItsDriverIsNotReady(t *testing.T) {
	t.Parallel()
	for _, patient := range []bool{false, true} {
		r := newRig(t, "910B")
		if r.opts.WaitForNPUs = patient; patient {
			r.devices("davinci_manager")
		}
		r.chips.Fail(sim.CallInit, sim.AllChips, ascend.StatusInternal)
		r.launch()
		r.awaitReport("the wait", func(s status.Report) bool {
			return s.Phase == status.WaitingForDriver && s.Live && !s.Ready && strings.Contains(s.Why, "internal error")
		})
	}
}

func TestStatusShowsAResetAndItsOutcome(t *testing.T) {
	t.Parallel()
	r := resetRig(t, "910B")
	release := r.chips.Hang(sim.CallReset, sim.AllChips)
	defer release()
	r.start(res910)
	r.raise(1, codeRestart)
	r.awaitReport("the reset", func(s status.Report) bool { return s.Chips[1].Reason == "reset" && !s.Chips[1].Healthy && s.Live })
	release()
	r.awaitReport("the cure", func(s status.Report) bool { return s.Resets.Cured == 1 && s.Chips[1].State == status.Free })
}

func TestHungDriverFailsLivenessAndKeepsHealth(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B")
	r.opts.stuckLimit, r.opts.HealthzAddress = 5*time.Second, "127.0.0.1:0"
	r.start(res910)
	release := r.chips.Hang(sim.CallHealth, 3)
	defer release()
	report := r.awaitReport("a stuck driver", func(s status.Report) bool { return s.Driver.StuckIn == "read health" })
	if chip := report.Chips[3]; !chip.Healthy || report.At.Sub(chip.PolledAt) < 5*time.Second || report.Live || !report.Ready {
		t.Errorf("got %+v", report)
	}
	_, err := NewClient(r.opts).Live(r.ctx())
	wantError(t, err, `stuck in "read health"`)
	code, _ := r.get("liveness probes", "/")
	equal(t, "healthz", code, http.StatusServiceUnavailable)
	release()
	r.awaitReport("a live plugin", func(s status.Report) bool { return s.Live && s.Driver.StuckIn == "" })
}

func TestLivenessLimits(t *testing.T) {
	t.Parallel()
	const m = time.Minute
	for name, c := range map[string]struct {
		period, stepped, called, stuck time.Duration
		resetting                      bool
		want                           string
	}{
		"briefly stuck":       {stuck: 4 * m, called: 4 * m},
		"stuck":               {stuck: 6 * m, called: 6 * m, want: "driver has been stuck"},
		"stuck, long period":  {period: 30 * m, stuck: 6 * m, want: "driver has been stuck"},
		"no loop":             {stepped: 6 * m, want: "loop has not run"},
		"no polls":            {called: 6 * m, want: "not been polled"},
		"long period":         {period: 30 * m, stepped: 34 * m, called: 34 * m},
		"late, long period":   {period: 30 * m, stepped: 36 * m, want: "loop has not run"},
		"reset":               {resetting: true, stuck: 20 * m, stepped: 20 * m, called: 20 * m},
		"deadlock in a reset": {resetting: true, stepped: 70 * m, want: "loop has not run"},
	} {
		now := time.Now()
		v := vitals{at: now, progress: progress{node: &node.Node{}, called: now.Add(-c.called)}, state: &node.State{At: now.Add(-c.stepped)}}
		if c.stuck > 0 {
			v.stuckIn, v.stuckSince = "a call", now.Add(-c.stuck)
		}
		if c.resetting {
			v.state.Resets.Running = &reset.Running{}
		}
		if err := v.live(Options{Period: c.period}); (err == nil) != (c.want == "") || !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%s: got %v, want %q", name, err, c.want)
		}
	}
}

func TestLostAPIServerAndUnsavedStateFailNoProbe(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B").withAPI()
	r.write("state/state.json.new/obstacle", "")
	r.api.SetMode(apitest.Refuse)
	r.start(res910)
	_, err := NewClient(r.opts).Cordon(r.ctx(), "Ascend910-0", "")
	wantError(t, err, "in force, but could not be saved")
	r.awaitUnhealthy(res910, ids910(0)...)
	r.awaitReport("both troubles", func(s status.Report) bool { return s.API.Away && !s.StateFile.Writable && s.Live && s.Ready })
}

func TestStatusSocketReturnsAfterItWasDeleted(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B")
	r.start(res910)
	must(t, os.Rename(r.opts.StateDir, r.path("gone")))
	r.awaitReport("anything", func(status.Report) bool { return true })
}

func TestMonitoringFilesUseExposedNames(t *testing.T) {
	t.Parallel()
	r := newRig(t, "910B").withAPI()
	r.opts.MetricsAddress = "127.0.0.1:0"
	r.start(res910)
	r.run("job", nil, taking(res910, ids910(2)...))
	r.raise(2, codeSeparate)
	report := r.awaitReport("the fault under the pod", func(s status.Report) bool {
		chip := s.Chips[2]
		return len(chip.Faults) == 1 && slices.Equal(chip.Holders, []status.Pod{{Namespace: "default", Name: "job"}}) && len(s.Problems) > 0
	})
	_, page := r.get("metrics", "/metrics")
	fault := fmt.Sprintf(`berth_ascend_fault_start_time_seconds{code="A0000004",device="Ascend910-2",holder_namespace="default",holder_pod="job",level="SeparateNPU"} %g`,
		float64(report.Chips[2].Faults[0].Since.Unix()))
	for _, want := range []string{fault, `berth_ascend_driver_call_duration_seconds_count{kind="poll"}`} {
		if !strings.Contains(page, want) {
			t.Errorf("%s is missing from:\n%s", want, page)
		}
	}

	find := func(pattern, text string) [][]string {
		return regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1)
	}
	read := func(name string) string {
		text, err := os.ReadFile("../../" + name)
		must(t, err)
		return string(text)
	}
	labels := map[string][]string{}
	for _, sample := range find(`(?m)^(berth_\w+)(\S*) `, page) {
		labels[sample[1]] = []string{"instance"}
		for _, label := range find(`(\w+)="`, sample[2]) {
			labels[sample[1]] = append(labels[sample[1]], label[1])
		}
	}
	// A query and its labels are within one alert, or on one line of the dashboard.
	queries := slices.Concat(strings.Split(read("deployments/monitoring/alerts.yaml"), "- alert:"), strings.Split(read("deployments/monitoring/dashboard.json"), "\n"))
	for _, query := range queries {
		// This only picks the targets that are Ascend plugins.
		query = strings.ReplaceAll(query, "and on (instance, job) berth_ascend_live", "")
		for _, name := range find(`berth_\w+`, query) {
			if labels[name[0]] == nil {
				t.Errorf("%s is not exposed", name[0])
			}
			for _, use := range find(`(\w+)(?:=~|!~|!=|=)\\?"|\$labels\.(\w+)|by \((.*?)\)|\{\{(\w+)\}\}`, query) {
				for label := range strings.SplitSeq(strings.Join(use[1:], ""), ", ") {
					if !slices.Contains(labels[name[0]], label) {
						t.Errorf("%s has no label %s", name[0], label)
					}
				}
			}
		}
	}

	documented, exposed := map[string][]string{}, map[string][]string{}
	for _, row := range find("(?m)^\\| `(berth_\\w+)` \\|(.*?)\\|", read("docs/operating.md")) {
		documented[row[1]] = slices.Sorted(slices.Values(strings.Fields(strings.NewReplacer("`", "", ",", "").Replace(row[2]))))
	}
	for _, family := range find(`# TYPE (berth_\w+) (\w+)`, page) {
		sample := family[1]
		if family[2] == "histogram" {
			sample += "_sum"
		}
		exposed[family[1]] = labels[sample][1:]
	}
	equal(t, "the documented metrics", documented, exposed)
}
