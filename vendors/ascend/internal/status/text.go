package status

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf8"
)

const (
	width  = 80
	indent = 14
)

// Text is the Report for a terminal of 80 columns.
func (r Report) Text() string {
	var p page
	p.item("Plugin", strings.TrimSuffix(string(r.Phase)+": "+r.Why, ": "))
	p.item("Probes", either(r.Live, "live", "NOT LIVE")+", "+either(r.Ready, "ready", "NOT READY"))
	if len(r.Chips) > 0 {
		p.WriteByte('\n')
		r.table(&p)
	}
	for _, chip := range r.Chips {
		r.details(&p, chip)
	}

	p.WriteByte('\n')
	for _, resource := range r.Resources {
		p.item("Kubelet", string(resource.Name)+either(resource.Registered, " is registered", " is NOT REGISTERED"))
	}
	driver := either(r.Driver.Simulated, "SIMULATED ", "") + cmp.Or(strings.TrimSpace(string(r.Family)+" "+r.Driver.Version), "no chips known")
	if r.Driver.StuckIn != "" {
		driver += fmt.Sprintf(", STUCK in %q since %s", r.Driver.StuckIn, r.moment(r.Driver.StuckSince))
	}
	p.item("Driver", driver)
	for _, document := range slices.Sorted(maps.Keys(r.FaultTables)) {
		p.item("Fault table", fmt.Sprintf("%s: %s", document, r.FaultTables[document]))
	}
	if r.Resets != nil && *r.Resets != (Resets{}) {
		p.item("Resets", fmt.Sprintf("%d cured, %d failed", r.Resets.Cured, r.Resets.Failed))
	}
	if r.StateFile != nil {
		p.item("State file", either(r.StateFile.Writable, "in ", "NOT WRITABLE in ")+r.StateFile.Dir)
	}
	if r.API != nil {
		p.item("API server", either(r.API.Configured,
			fmt.Sprintf("%s, %d writes pending", either(r.API.Away, "AWAY", "in use"), r.API.PendingWrites), "none, so nothing is published"))
	}
	for _, problem := range r.Problems {
		p.item("Problem", problem.Topic+": "+problem.Text)
	}
	return p.String()
}

func (r Report) table(p *page) {
	table := tabwriter.NewWriter(p, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "CHIP\tPHY\tLOGIC\tCARD\tPCI\tHEALTH\tSTATE\tPOLL")
	for _, c := range r.Chips {
		// The state of an unhealthy chip would only repeat its health.
		state := either(c.Healthy, string(c.State), string(c.Reason))
		fmt.Fprintf(table, "%s\t%d\t%d\t%d/%d\t%s\t%s\t%s\t%s\n", printable(string(c.Name)), c.PhysicalID, c.LogicID, c.CardID, c.Slot,
			printable(cmp.Or(string(c.PCI), "-")), either(c.Healthy, "Healthy", "Unhealthy"), state, r.age(c.PolledAt))
	}
	_ = table.Flush() // A page cannot fail.
}

func (r Report) details(p *page, c Chip) {
	if c.Why == "" && len(c.Holders)+len(c.VNPUs)+len(c.Faults) == 0 {
		return
	}
	fmt.Fprintf(p, "\n%s\n", printable(string(c.Name)))
	for _, pod := range c.Holders {
		p.item("  Holder", either(pod.Name == "", "a pod that the kubelet has not named yet", pod.Namespace+"/"+pod.Name))
	}
	for _, vnpu := range c.VNPUs {
		p.item("  vNPU", fmt.Sprintf("%s (%s)", vnpu.Name, vnpu.Template))
	}
	for _, fault := range c.Faults {
		p.item("  Fault", fmt.Sprintf("%s %s since %s", fault.Code, fault.Level, r.moment(fault.Since)))
	}
	if c.Why != "" {
		p.item("  Why", c.Why)
		p.item("  Since", r.moment(c.Since))
		p.item("  Next", c.Next)
	}
}

func (r Report) moment(t time.Time) string {
	return fmt.Sprintf("%s (%s ago)", t.Format(time.RFC3339), r.age(t))
}

func (r Report) age(t time.Time) string {
	switch d := max(r.At.Sub(t), 0); {
	case t.IsZero():
		return "never"
	case d < 2*time.Minute:
		return fmt.Sprintf("%ds", d/time.Second)
	case d < 2*time.Hour:
		return fmt.Sprintf("%dm", d/time.Minute)
	case d < 48*time.Hour:
		return fmt.Sprintf("%dh", d/time.Hour)
	default:
		return fmt.Sprintf("%dd", d/(24*time.Hour))
	}
}

type page struct{ strings.Builder }

// item writes a label with its text wrapped beside it. A word is never broken,
// so that names and paths can be copied.
func (p *page) item(label, text string) {
	fmt.Fprintf(p, "%-*s", indent-1, label)
	column := indent - 1
	for word := range strings.FieldsSeq(text) {
		length := 1 + utf8.RuneCountInString(word)
		if column+length > width && column >= indent {
			fmt.Fprintf(p, "\n%*s", indent-1, "")
			column = indent - 1
		}
		p.WriteString(" " + printable(word))
		column += length
	}
	p.WriteByte('\n')
}

// printable keeps text from pods, files and the driver from steering a terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune { return either(unicode.IsGraphic(r), r, '?') }, text)
}

func either[T any](condition bool, yes, no T) T {
	if condition {
		return yes
	}
	return no
}
