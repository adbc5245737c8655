package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"

	"github.com/berth/berth/framework/conformance"
)

// report is the results so far, in the shape that --json prints.
type report struct {
	Passed  int   `json:"passed"`
	Failed  int   `json:"failed"`
	Skipped int   `json:"skipped"`
	Checks  []row `json:"checks"`
}

type row struct {
	Name    string             `json:"name"`
	Status  conformance.Status `json:"status"`
	Seconds float64            `json:"seconds"`
	Detail  string             `json:"detail"`
	Why     string             `json:"why"`
}

func (r *report) add(result conformance.Result) {
	r.Checks = append(r.Checks, row{result.Name, result.Status, result.Elapsed.Seconds(), result.Detail, result.Why})
	switch result.Status {
	case conformance.Pass:
		r.Passed++
	case conformance.Fail:
		r.Failed++
	case conformance.Skip:
		r.Skipped++
	}
}

// printLast prints one row of the table. Its columns are fixed, so that each
// row can appear as soon as its check ends.
func (r *report) printLast(w io.Writer) {
	line := func(name, status, time, detail string) {
		fmt.Fprintln(w, strings.TrimRight(fmt.Sprintf("%-20s  %-6s  %7s  %s", name, status, time, detail), " "))
	}
	if len(r.Checks) == 1 {
		line("CHECK", "RESULT", "SECONDS", "DETAIL")
	}
	c := r.Checks[len(r.Checks)-1]
	status, detail := string(c.Status), strings.Join(strings.Fields(c.Detail), " ")
	if c.Status == conformance.Fail {
		status = "FAIL"
		defer line("", "", "", c.Why)
	}
	line(c.Name, status, fmt.Sprintf("%.3f", c.Seconds), detail)
}

func (r *report) printTotal(w io.Writer) error {
	_, err := fmt.Fprintf(w, "\n%d passed, %d failed, %d skipped\n", r.Passed, r.Failed, r.Skipped)
	return err
}

func (r *report) printJSON(w io.Writer) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(r)
}
