package placement

import (
	"fmt"
	"slices"
	"testing"
)

func FuzzCPUList(f *testing.F) {
	for _, list := range []string{"0-23,48-71\n", "5", "", "3-1", "-1", "1--2", "0 - 3", "99999999999999999999"} {
		f.Add(list)
	}
	f.Fuzz(func(t *testing.T, list string) {
		ranges, err := parseCPUs(list)
		if err != nil {
			return
		}
		plain := ""
		for _, r := range ranges {
			if r.first < 0 || r.last < r.first {
				t.Errorf("%v is no range of CPUs", r)
			}
			plain += fmt.Sprintf("%d-%d,", r.first, r.last)
		}
		if again, err := parseCPUs(plain); err != nil || !slices.Equal(again, ranges) {
			t.Errorf("%q reads as %v, %v; want %v", plain, again, err, ranges)
		}
	})
}
