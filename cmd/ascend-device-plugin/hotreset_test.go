package main

import (
	"reflect"
	"testing"
	"time"

	"github.com/urfave/cli/v2"
)

func TestHotResetOneWorksAsTwoAndSaysWhatIsLost(t *testing.T) {
	h := newHost(t)
	parse := func(arg string) *settings {
		s := newSettings()
		h.must((&cli.App{Flags: s.flags(), Action: s.finish, HideHelp: true}).Run([]string{"", arg}))
		return s
	}
	one, two := parse("-hotReset=1"), parse("-hotReset=2")
	if !reflect.DeepEqual(one.options, two.options) || !one.options.HotReset || one.options.ResetDelay != time.Minute || len(two.notes) > 0 {
		t.Errorf("1 gives %+v\n2 gives %+v and the notes %q", one.options, two.options, two.notes)
	}
	h.contains(h.start("-hotReset=1").log(), `level=warning msg="-hotReset=1 works as 2`, "rescheduled instead of resuming in place")
}
