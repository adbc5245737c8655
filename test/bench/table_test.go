package bench

import (
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
)

// table prints as Markdown.
type table struct {
	head []string
	rows [][]string
}

// row finds or adds a row.
func (t *table) row(name string) []string {
	for _, row := range t.rows {
		if row[0] == name {
			return row
		}
	}
	row := make([]string, len(t.head))
	row[0], t.rows = name, append(t.rows, row)
	return row
}

func (t *table) set(name string, cells ...any) { t.setFrom(1, name, cells...) }

func (t *table) setFrom(column int, name string, cells ...any) {
	row := t.row(name)
	for i, cell := range cells {
		if d, ok := cell.(time.Duration); ok {
			cell = rounded(d)
		}
		row[column+i] = fmt.Sprint(cell)
	}
}

func (t table) String() string {
	if len(t.rows) == 0 {
		return ""
	}
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 1, ' ', 0)
	for _, row := range slices.Concat([][]string{t.head, slices.Repeat([]string{"---"}, len(t.head))}, t.rows) {
		fmt.Fprintf(w, "| %s\t|\n", strings.Join(row, "\t| "))
	}
	_ = w.Flush() // A Builder never fails.
	return "\n" + text.String()
}

func rounded(d time.Duration) string {
	switch ms := d.Seconds() * 1000; {
	case ms < 1:
		return fmt.Sprintf("%.3f ms", ms)
	case ms < 10:
		return fmt.Sprintf("%.2f ms", ms)
	case ms < 1000:
		return fmt.Sprintf("%.1f ms", ms)
	case ms < 10000:
		return fmt.Sprintf("%.3f s", d.Seconds())
	}
	return fmt.Sprintf("%.1f s", d.Seconds())
}

// Both are in bytes.
type (
	megabytes int64
	mebibytes int64
)

func (b megabytes) String() string { return fmt.Sprintf("%.1f MB", float64(b)/1e6) }
func (b mebibytes) String() string { return fmt.Sprintf("%.1f MiB", float64(b)/(1<<20)) }

func ratio[T ~int64](floor, berth T) string {
	return fmt.Sprintf("%.2f", float64(berth)/float64(floor))
}

func verdict(holds bool) string {
	if holds {
		return "yes"
	}
	return "NO"
}

type samples []time.Duration

func (s samples) median() time.Duration { return slices.Sorted(slices.Values(s))[len(s)/2] }

// pair is the samples of the floor and of Berth.
type pair struct{ floor, berth samples }

// interleave takes samples in turn, so that noise hits both sides.
func interleave(rounds int, floor, berth func() time.Duration) (p pair) {
	for range rounds {
		p.floor, p.berth = append(p.floor, floor()), append(p.berth, berth())
	}
	return p
}

func repeat(rounds int, sample func() time.Duration) (s samples) {
	for range rounds {
		s = append(s, sample())
	}
	return s
}

func timed(f func()) time.Duration {
	began := time.Now()
	f()
	return time.Since(began)
}

// relative reports medians whose target is a multiple of the floor.
func (p part) relative(name string, times pair, factor float64) {
	floor, berth := times.floor.median(), times.berth.median()
	p.targets.set(name, floor, berth, ratio(floor, berth), fmt.Sprint(factor, " x floor"), verdict(float64(berth) <= factor*float64(floor)))
}

// within reports a time with a fixed target. floor is a time, or empty.
func (p part) within(name string, floor any, berth, limit time.Duration) {
	p.targets.set(name, floor, berth, "", limit, verdict(berth <= limit))
}

// count reports a count, and asserts it.
func (p part) count(name string, got, least, most int) {
	p.Helper()
	target := fmt.Sprint(least, " to ", most)
	if least == most {
		target = fmt.Sprint(most)
	}
	holds := least <= got && got <= most
	if p.targets.set(name, "", got, "", target, verdict(holds)); !holds {
		p.Errorf("%s: got %d, want %s", name, got, target)
	}
}
