package health

import (
	"testing"
	"time"

	"github.com/berth/berth/ascend"
)

func TestVerdictByLevelAndUse(t *testing.T) {
	config := configOf(t, testCodes, "")
	for _, row := range []struct {
		name                  string
		codes                 []ascend.FaultCode
		level, reset          ascend.Level
		idle, busy, busyReset bool
	}{
		{"no fault", nil, ascend.NormalNPU, 0, true, true, true},
		{"harmless", []ascend.FaultCode{harmless}, ascend.NotHandleFault, 0, true, true, true},
		{"sub-health outranks harmless", []ascend.FaultCode{harmless, subHealth}, ascend.SubHealthFault, 0, true, true, true},
		{"restart request", []ascend.FaultCode{twice}, ascend.RestartRequest, ascend.RestartRequest, false, false, false},
		{"restart business", []ascend.FaultCode{business}, ascend.RestartBusiness, ascend.RestartBusiness, false, false, false},
		{"free restart", []ascend.FaultCode{freeRestart}, ascend.FreeRestartNPU, ascend.FreeRestartNPU, false, false, true},
		{"restart", []ascend.FaultCode{restart}, ascend.RestartNPU, ascend.RestartNPU, false, false, false},
		{"pre-separate", []ascend.FaultCode{preSeparate}, ascend.PreSeparateNPU, 0, false, true, true},
		{"separate", []ascend.FaultCode{separate, restart}, ascend.SeparateNPU, 0, false, false, false},
		{"pre-separate hides no restart", []ascend.FaultCode{preSeparate, restart}, ascend.PreSeparateNPU, 0, false, false, false},
		{"free restart hides no request", []ascend.FaultCode{freeRestart, twice}, ascend.FreeRestartNPU, ascend.FreeRestartNPU, false, false, false},
		{"harmless hides no unlisted code", []ascend.FaultCode{harmless, unlisted}, ascend.SeparateNPU, 0, false, false, false},
		{"network codes do not count", []ascend.FaultCode{linkDown, 0x81078607}, ascend.NormalNPU, 0, true, true, true},
		{"DPU sub-health is fixed", []ascend.FaultCode{codeDPUSubHealth}, ascend.NotHandleFault, 0, true, true, true},
	} {
		t.Run(row.name, func(t *testing.T) {
			r := newRig(t, config)
			for _, code := range row.codes {
				r.raise(code)
			}
			r.level(row.level).healthy(Use{}, row.idle).healthy(Use{HotReset: true}, row.idle)
			r.healthy(Use{InUse: true}, row.busy).healthy(Use{InUse: true, HotReset: true}, row.busyReset)
			equal(t, "unhealthy", r.Report(0).Chip.Unhealthy, !row.idle)
			equal(t, "reset level", r.Report(0).ResetLevel, row.reset)
		})
	}
}

func fourFaultyChips(t *testing.T, config Config) {
	r := newRig(t, config)
	r.id = 2
	r.raise(twice).recover(twice).poll(notice)
	r.id = 1
	r.raise(restart).at(1).raise(harmless)
	r.id = 2
	r.at(2).raise(twice).recover(twice).poll(notice)
	r.id = 3
	r.at(3).raise(linkDown)
	r.id = 4
	r.at(4).raise(subHealth).at(25)

	const manual, pre = ascend.ManuallySeparateNPU, ascend.PreSeparateNPU
	for id, want := range []Report{
		{},
		{ResetLevel: ascend.RestartNPU, Chip: Class{ascend.RestartNPU, []Fault{
			{restart, "8C03A000", ascend.RestartNPU, at(0), ascend.RestartNPU},
			{harmless, "80E21007", ascend.NotHandleFault, at(1), ascend.NotHandleFault},
		}, true}},
		{
			Chip: Class{manual, []Fault{{twice, "80C98008", manual, at(2), ascend.NormalNPU}}, true}, Separated: true,
			Escalations: []Escalation{{twice, "80C98008", manual, at(2), ByFrequency}},
		},
		{
			Network:     Class{pre, []Fault{{linkDown, "81078603", pre, at(23), ascend.NotHandleFault}}, true},
			Escalations: []Escalation{{linkDown, "81078603", pre, at(23), ByDuration}},
		},
		{Chip: Class{ascend.SubHealthFault, []Fault{{subHealth, "81078605", ascend.SubHealthFault, at(4), ascend.SubHealthFault}}, false}},
	} {
		equal(t, "report", r.Report(ascend.PhysicalID(id)), want)
	}
	_, reason := r.Report(2).Verdict(Use{})
	equal(t, "reason", reason, "fault 80C98008 occurred too often (ManuallySeparateNPU)")
}

func TestReportsOfFourFaultyChips(t *testing.T) {
	fourFaultyChips(t, configOf(t, testCodes, testRules))
}

func TestEventsAndPolls(t *testing.T) {
	stories{
		"a recovery waits for a later poll": func(r *rig) {
			r.raise(restart).at(10).recover(restart).level(ascend.RestartNPU)
			equal(r.t, "unconfirmed", r.Unconfirmed(), map[ascend.PhysicalID]time.Time{0: at(10)})
			r.read(Reading{Started: at(9)}).level(ascend.RestartNPU)
			r.poll(major, restart).read(Reading{CodesErr: ascend.StatusInternal}).level(ascend.RestartNPU)
			r.at(10.1).poll(notice).shows().noticed("raised 8C03A000 RestartNPU", "recovered 8C03A000 RestartNPU")
			equal(r.t, "unconfirmed chips", len(r.Unconfirmed()), 0)
		},
		"a lagging list does not clear a raise": func(r *rig) {
			r.at(10).raise(restart).read(Reading{Started: at(9)}).at(11.9).poll(notice).level(ascend.RestartNPU)
		},
		"a lagging list does not raise a cleared code again": func(r *rig) {
			r.raise(twice).recover(twice).poll(notice).at(1).poll(major, twice).shows()
		},
		"an overtaken poll is ignored": func(r *rig) {
			r.poll(major, twice).at(10).poll(notice).at(20).poll(notice)
			r.read(Reading{Started: at(5), Codes: []ascend.FaultCode{twice}}).shows()
		},
		"lost events heal both ways": func(r *rig) {
			r.raise(harmless).at(5).poll(major, restart).shows("8C03A000:RestartNPU@5").at(10).poll(notice).shows()
		},
		"a repeat keeps the first time and does not count": func(r *rig) {
			r.raise(twice).at(5).raise(twice).shows("80C98008:RestartRequest@0").noticed("raised 80C98008 RestartRequest")
		},
		"a poll and then its event count once": func(r *rig) {
			r.poll(major, twice).raise(twice).separated(false).noticed("raised 80C98008 RestartRequest")
		},
		"a poll and then its one-off count once": func(r *rig) {
			r.poll(major, twice).once(twice).poll(notice).shows()
		},
		"two raises count twice though the list never changed": func(r *rig) {
			r.raise(twice).recover(twice).poll(major, twice).raise(twice).separated(true)
		},
		"two polled raises count twice": func(r *rig) {
			r.poll(major, twice).at(5).poll(notice).at(10).poll(major, twice).separated(true)
		},
		"a list that falls short of the health value clears nothing": func(r *rig) {
			r.raise(twice).at(5).poll(major).level(ascend.RestartRequest).at(10).poll(major, twice).separated(false)
			r.event(ascend.Raised, harmless, minor).at(15).poll(major, harmless).at(20).poll(major, harmless, twice).separated(false)
		},
		"but it confirms a recover event": func(r *rig) { r.raise(twice).at(5).recover(twice).poll(major).shows() },
		"a one-off shows for five seconds": func(r *rig) {
			r.once(twice).at(3).poll(notice).shows("80C98008:RestartRequest@0").noticed("once 80C98008 RestartRequest")
			equal(r.t, "reset level", r.Report(0).ResetLevel, ascend.NormalNPU)
			equal(r.t, "next", r.Next(), at(5))
			r.at(5).shows().noticed()
			equal(r.t, "next", r.Next(), time.Time{})
		},
		"a one-off that the driver goes on listing counts once": func(r *rig) {
			r.once(twice).at(30).poll(major, twice).level(ascend.RestartRequest)
		},
		"failed reads keep the last health": func(r *rig) {
			r.raise(restart).at(100).read(Reading{CodesErr: ascend.StatusTimeout, HealthErr: ascend.StatusTimeout}).shows("8C03A000:RestartNPU@0")
		},
		"a list that may be cut off clears nothing": func(r *rig) {
			codes := make([]ascend.FaultCode, fullList)
			for i := range codes {
				codes[i] = unlisted + ascend.FaultCode(i)
			}
			r.raise(restart).at(10).poll(minor, codes...).level(ascend.RestartNPU)
		},
		"only an answer brings a lost card back": func(r *rig) {
			r.notReady().at(10).read(Reading{HealthErr: ascend.StatusInternal}).shows("40F84E00:RestartNPU@0")
			equal(r.t, "lost", r.Report(0).Lost, true)
			r.poll(notice).shows()
		},
		"a lost card's empty list clears nothing": func(r *rig) {
			r.raise(separate).at(10).read(Reading{HealthErr: ascend.StatusNotReady}).level(ascend.SeparateNPU)
		},
		"the end of a reset only asks for a poll": func(r *rig) {
			r.at(1).once(ascend.CodeResetFinished).raise(0).shows().noticed()
			equal(r.t, "unconfirmed", r.Unconfirmed(), map[ascend.PhysicalID]time.Time{0: at(1)})
			equal(r.t, "unconfirmed chips", len(r.poll(notice, ascend.CodeResetFinished).shows().Unconfirmed()), 0)
		},
		"nothing counts during our own reset": func(r *rig) {
			r.raise(twice).at(10).resetting(true).notReady().shows("80C98008:RestartRequest@0")
			r.recover(twice).raise(twice).at(20).poll(notice).at(30).resetting(false)
			r.read(Reading{Started: at(29), HealthErr: ascend.StatusNotReady}).shows()
			r.poll(major, twice).shows("80C98008:RestartRequest@30")
			r.recover(twice).raise(twice).separated(true)
		},
		"leading zeros are published": func(r *rig) {
			r.raise(0x20001002).shows("020001002:NotHandleFault@0")
		},
	}.run(t, newRig, configOf(t, testCodes, testRules))
}

func TestSeverityWithTable(t *testing.T) {
	busy := Use{InUse: true}
	stories{
		"events rate unlisted codes": func(r *rig) {
			r.event(ascend.Raised, unlisted, minor).level(ascend.NotHandleFault).raise(unlisted).level(ascend.SeparateNPU)
		},
		"a polled code takes the chip's health": func(r *rig) {
			r.poll(minor, unlisted).level(ascend.NotHandleFault).poll(notice).at(5).poll(major, unlisted).level(ascend.SeparateNPU)
		},
		"severity is kept per chip, and saved": func(r *rig) {
			r.event(ascend.Raised, unlisted, critical)
			r.id = 1
			r.poll(minor, unlisted).restart().level(ascend.NotHandleFault)
			r.id = 0
			r.at(5).poll(minor, unlisted).level(ascend.SeparateNPU)
		},
		"unknown severity withholds only an idle chip, until it is known": func(r *rig) {
			r.read(Reading{Codes: []ascend.FaultCode{unlisted}, HealthErr: ascend.StatusTimeout}).healthy(Use{}, false).healthy(busy, true)
			r.poll(critical, unlisted).healthy(busy, false)
		},
		"a harmless code does not hide a critical one": func(r *rig) {
			r.poll(critical, harmless, unlisted).level(ascend.SeparateNPU)
		},
		"a link that is down is not blamed on another code": func(r *rig) {
			r.poll(major, linkDown, unlisted).healthy(busy, true).healthy(Use{}, false)
			r.poll(minor, unlisted).level(ascend.NotHandleFault)
		},
		"a code in doubt is blamed once it is alone": func(r *rig) {
			r.poll(major, harmless).poll(major, harmless, unlisted).healthy(busy, true)
			r.at(5).poll(major, unlisted).healthy(busy, false)
		},
		"a minor code is not blamed for a later one": func(r *rig) {
			r.poll(minor, unlisted).poll(critical, unlisted).level(ascend.NotHandleFault)
			r.poll(critical, unlisted, unlisted2).shows("AAAA0001:NotHandleFault@0", "AAAA0002:SeparateNPU@0")
		},
		"a health value that lagged is corrected": func(r *rig) {
			r.poll(notice, unlisted).poll(critical, unlisted).poll(critical, unlisted).level(ascend.SeparateNPU)
		},
		"two unlisted codes cannot cover for each other": func(r *rig) {
			r.poll(critical, unlisted, unlisted2).level(ascend.SeparateNPU).poll(minor, unlisted).level(ascend.NotHandleFault)
		},
		"a guess neither ends a job nor bars a reset": func(r *rig) {
			r.poll(critical, freeRestart, unlisted).healthy(Use{InUse: true, HotReset: true}, true)
			equal(r.t, "reset level", r.Report(0).ResetLevel, ascend.FreeRestartNPU)
		},
	}.run(t, coldRig, configOf(t, testCodes, ""))
}

func TestWithoutTables(t *testing.T) {
	busy := Use{InUse: true}
	stories{
		"critical":        func(r *rig) { r.event(ascend.Raised, twice, critical).level(ascend.SeparateNPU) },
		"critical polled": func(r *rig) { r.poll(critical, twice).healthy(busy, false) },
		"major":           func(r *rig) { r.raise(twice).healthy(busy, true).healthy(Use{}, false) },
		"major polled":    func(r *rig) { r.poll(major, twice).level(ascend.PreSeparateNPU) },
		"minor":           func(r *rig) { r.poll(minor, twice).level(ascend.NotHandleFault) },
		"lost card":       func(r *rig) { r.notReady().level(ascend.RestartNPU).healthy(busy, false) },
		"link down": func(r *rig) {
			r.raise(linkDown).shows("81078603:NotHandleFault@0").at(21).shows("81078603:PreSeparateNPU@20")
		},
		"a release ends the escalations that have no rule": func(r *rig) {
			ruleless := Escalation{Code: slow, Level: ascend.PreSeparateNPU, Time: at(0), Type: ByDuration}
			r.inherit(false, ruleless).poll(notice).raise(linkDown).at(21).release().restart().inherit(false, ruleless)
			r.shows("81078603:PreSeparateNPU@20")
		},
		"inherited escalations stand": func(r *rig) {
			r.inherit(false, Escalation{Code: flapping, Level: ascend.SeparateNPU, Time: at(1), Type: ByFrequency})
			r.poll(notice).at(1e6).restart().poll(notice).shows("70000002:SeparateNPU@1")
		},
	}.run(t, coldRig, Config{})
}

func TestEscalation(t *testing.T) {
	noRules := configOf(t, testCodes, `{"FaultFrequency":[]}`)
	stories{
		"by duration, strictly after the timeouts": func(r *rig) {
			r.raise(linkDown).at(20).shows("81078603:NotHandleFault@0")
			equal(r.t, "network unhealthy", r.Report(0).Network.Unhealthy, false)
			equal(r.t, "next", r.Next(), at(20.001))
			r.at(20.001).shows("81078603:PreSeparateNPU@20").at(100).recover(linkDown).at(160).shows("81078603:PreSeparateNPU@20")
			equal(r.t, "network unhealthy", r.Report(0).Network.Unhealthy, true)
			r.at(160.001).shows().noticed("raised 81078603 NotHandleFault", "recovered 81078603 NotHandleFault", "released 81078603 FaultDuration")
		},
		"a break restarts either timer": func(r *rig) {
			r.raise(linkDown).at(15).recover(linkDown).raise(linkDown).at(30).shows("81078603:NotHandleFault@15")
			r.at(40).recover(linkDown).at(90).raise(linkDown).recover(linkDown).at(150).shows("81078603:PreSeparateNPU@35").at(151).shows()
		},
		"twice within the window":  func(r *rig) { r.once(twice).at(86000).once(twice).at(1e7).separated(true) },
		"twice outside the window": func(r *rig) { r.once(twice).at(86500).once(twice).separated(false) },
		"one-offs are released": func(r *rig) {
			r.once(flapping).at(1).once(flapping).level(ascend.NotHandleFault).at(2).once(flapping).shows("70000002:SeparateNPU@2")
			r.at(50).once(flapping).at(150).shows("70000002:SeparateNPU@50").at(151).shows()
			r.once(flapping).level(ascend.NotHandleFault)
		},
		"an active code is not released": func(r *rig) {
			r.once(flapping).once(flapping).raise(flapping).at(500).poll(notice).at(600).level(ascend.SeparateNPU).at(601).shows()
		},
		"only long outages count, and the more severe escalation shows": func(r *rig) {
			r.raise(linkDown).recover(linkDown).raise(linkDown).at(30).recover(linkDown).separated(false)
			r.at(100).raise(linkDown).at(121).shows("81078603:ManuallySeparateNPU@120").separated(true).healthy(Use{}, true)
			r.release().shows("81078603:PreSeparateNPU@120")
		},
		"other codes show the class's escalation and come first": func(r *rig) {
			r.once(twice).once(twice).at(10).raise(harmless).shows("80E21007:ManuallySeparateNPU@10", "80C98008:ManuallySeparateNPU@0")
		},
		"a reset can cure a lasting fault, but not its aftermath": func(r *rig) {
			equal(r.t, "reset level", r.raise(slow).at(6).Report(0).ResetLevel, ascend.RestartNPU)
			equal(r.t, "reset level", r.poll(notice).level(ascend.RestartNPU).Report(0).ResetLevel, ascend.NormalNPU)
		},
		"a release leaves other faults and starts the count afresh": func(r *rig) {
			r.id = 63
			r.once(twice).once(twice).once(twice).at(10).raise(restart).separated(true).Notices()
			r.release().separated(false).level(ascend.RestartNPU).noticed("released 80C98008 FaultFrequency").once(twice).separated(false)
		},
		"a manual separation outlives its rule": func(r *rig) {
			r.once(twice).once(twice).configure(noRules).at(1e7).separated(true).healthy(Use{InUse: true}, false).release().shows()
		},
		"other escalations follow their rules": func(r *rig) {
			r.raise(slow).at(6).configure(configOf(t, testCodes, `{"FaultDuration":[{"EventId":["70000003"],"FaultHandling":"SeparateNPU"}]}`))
			r.shows("70000003:SeparateNPU@5").configure(noRules).shows("70000003:NotHandleFault@0")
		},
		"counts survive a reload and a restart": func(r *rig) {
			r.once(twice).configure(configOf(t, testCodes, testRules)).restart().once(twice).restart().separated(true)
		},
	}.run(t, newRig, configOf(t, testCodes, testRules))
}

func TestStart(t *testing.T) {
	manual := Escalation{Code: twice, Level: ascend.ManuallySeparateNPU, Time: at(0), Type: ByFrequency}
	stories{
		"standing faults are no raises": func(r *rig) {
			r.read(Reading{CodesErr: ascend.StatusTimeout}).poll(major, twice).restart().poll(major, twice).restart().poll(major, twice).noticed()
			r.recover(twice).raise(twice).separated(false)
		},
		"a card that is lost from the start is no raise": func(r *rig) {
			r.notReady().at(5).poll(notice).at(10).notReady().separated(false).at(15).poll(notice).at(20).notReady().separated(true)
		},
		"a fault that ended while we were away is not escalated": func(r *rig) {
			r.raise(slow)
			r.now = at(3600)
			r.restart().level(ascend.NotHandleFault).poll(notice).shows()
		},
		"nor is it after a poll that failed": func(r *rig) {
			r.raise(slow)
			r.now = at(3600)
			r.restart().read(Reading{CodesErr: ascend.ErrStuck, HealthErr: ascend.ErrStuck}).at(3601).poll(notice).shows()
		},
		"a poll that failed releases nothing": func(r *rig) {
			r.raise(slow).at(6).poll(notice)
			r.now = at(3600)
			r.restart().read(Reading{CodesErr: ascend.ErrStuck}).level(ascend.RestartNPU).poll(notice).shows()
		},
		"a new fault is escalated though polls fail": func(r *rig) {
			r.raise(harmless).restart().read(Reading{CodesErr: ascend.ErrStuck}).raise(slow).at(6).level(ascend.RestartNPU)
		},
		"a link that came up while we were away is not escalated": func(r *rig) {
			r.link(LinkUp).raise(linkDown)
			r.now = at(60)
			r.restart().poll(notice).link(LinkUp).shows()
		},
		"a link that stayed down is": func(r *rig) {
			r.link(LinkDown)
			r.now = at(60)
			r.restart().poll(notice).shows("81078603:NotHandleFault@0").link(LinkDown).shows("81078603:PreSeparateNPU@20")
		},
		"a fault that went on is": func(r *rig) {
			r.raise(slow)
			r.now = at(3600)
			r.restart().poll(major, slow).shows("70000003:RestartNPU@5")
		},
		"a clock that was set back does not freeze a fault": func(r *rig) {
			r.at(1e6).raise(restart)
			r.now = at(0)
			r.restart().at(5).poll(notice).shows()
		},
		"a name without a reason is separated for the longest release time": func(r *rig) {
			r.inherit(true).poll(notice).separated(true).healthy(Use{InUse: true}, false).shows()
			equal(r.t, "escalations", r.Report(0).Escalations, []Escalation{{0, "AutofillFaultCode", ascend.ManuallySeparateNPU, at(0), Autofill}})
			r.at(172800).separated(true).at(172801).separated(false)
		},
		"a reason without a name is dropped": func(r *rig) { r.inherit(false, manual).shows() },
		"an outdated ConfigMap does not undo a release": func(r *rig) {
			r.inherit(true, manual).inherit(true, manual).shows("80C98008:ManuallySeparateNPU@0").release().restart().inherit(true, manual).separated(false)
		},
		"an empty ConfigMap releases nothing": func(r *rig) { r.once(twice).once(twice).inherit(false).separated(true) },
		"release clocks restart": func(r *rig) {
			r.at(1000).inherit(false, Escalation{Code: linkDown, Level: ascend.PreSeparateNPU, Time: at(20), Type: ByDuration})
			r.poll(notice).at(1060).shows("81078603:PreSeparateNPU@20").at(1061).shows()
		},
	}.run(t, coldRig, configOf(t, testCodes, testRules))
}

func TestLinks(t *testing.T) {
	const down = "81078603:NotHandleFault@0"
	stories{
		"links that are always down leave the chip alone, through restarts": func(r *rig) {
			for i := range 10 {
				r.poll(notice).link(LinkDown).at(float64(100*i+100)).healthy(Use{}, true).shows("81078603:PreSeparateNPU@20").restart()
			}
		},
		"unknown is not down": func(r *rig) { r.link(LinkUnknown).shows() },
		"unknown is not up":   func(r *rig) { r.link(LinkDown).at(5).link(LinkUnknown).poll(notice).shows(down).link(LinkUp).shows() },
		"down lapses when the tool keeps failing, and its return is no raise": func(r *rig) {
			r.link(LinkUp).link(LinkDown).link(LinkUnknown).link(LinkUnknown).link(LinkDown).link(LinkUnknown).shows(down)
			r.at(30).restart().poll(notice).link(LinkUnknown).link(LinkUnknown).at(100).shows("81078603:PreSeparateNPU@20")
			r.link(LinkDown).link(LinkUnknown).link(LinkUnknown).link(LinkUnknown).at(200).shows()
			r.link(LinkDown).at(300).separated(false)
		},
		"a listed link stays down without the tool": func(r *rig) {
			r.link(LinkDown).poll(major, linkDown).link(LinkUnknown).link(LinkUnknown).link(LinkUnknown).shows(down).poll(notice).shows()
		},
		"a recover event is believed, whatever the list says": func(r *rig) {
			r.raise(linkDown).link(LinkDown).at(5).recover(linkDown).shows().at(10).poll(major, linkDown).shows()
			r.poll(notice).at(15).poll(major, linkDown).shows("81078603:NotHandleFault@15")
		},
		"but the tool can overrule it": func(r *rig) {
			r.recover(linkDown).at(5).link(LinkDown).shows("81078603:NotHandleFault@5")
		},
		"an answer from before the event is ignored": func(r *rig) {
			r.raise(linkDown).at(10).recover(linkDown).at(15).poll(notice).Link(0, LinkDown, at(9), r.now)
			r.shows()
		},
		"a lost recover event heals without the tool": func(r *rig) { r.raise(linkDown).at(5).poll(notice).shows() },
		"with the tool, it is asked first": func(r *rig) {
			r.link(LinkUp).raise(linkDown).at(5).poll(notice).shows(down)
			equal(r.t, "unconfirmed", r.LinkUnconfirmed(0), true)
			equal(r.t, "unconfirmed", r.link(LinkUp).shows().LinkUnconfirmed(0), false)
		},
		"the tool does not overrule the list": func(r *rig) {
			r.poll(major, linkDown).at(5).link(LinkUp).shows(down).poll(notice).shows()
		},
		"unlisted, it is escalated at once": func(r *rig) {
			r.configure(configOf(t, `{"SeparateNPUCodes":[]}`, "")).raise(linkDown).shows("81078603:PreSeparateNPU@0")
		},
		"the flag replaces the rule's delay": func(r *rig) {
			config := r.config
			config.LinkDownTimeout = 5 * time.Second
			r.configure(config).raise(linkDown).at(5).shows(down).at(6).shows("81078603:PreSeparateNPU@5")
		},
		"without the flag the rule's delay holds": func(r *rig) {
			r.configure(configOf(t, testCodes, `{"FaultDuration":[{"EventId":["81078603"],"FaultTimeout":90,"FaultHandling":"SeparateNPU"}]}`))
			r.raise(linkDown).at(90).shows(down).at(91).shows("81078603:SeparateNPU@90")
		},
	}.run(t, coldRig, configOf(t, testCodes, testRules))
}

func TestSnapshotChangesOnlyWithTheState(t *testing.T) {
	r := newRig(t, configOf(t, testCodes, testRules))
	changed := func() bool { _, changed := r.Snapshot(); return changed }
	equal(t, "changed at start", changed(), false)
	r.poll(major, unlisted).link(LinkUp)
	before, first := r.Snapshot()
	frozen := throughJSON(t, before)
	equal(t, "changed by a fault", first, true)
	r.at(5).poll(major, unlisted).link(LinkUp)
	equal(t, "changed by the same reading", changed(), false)
	r.restart().at(10).poll(major, unlisted)
	equal(t, "changed by a restart", changed(), false)
	r.poll(minor, unlisted)
	equal(t, "changed by a severity", changed(), true)
	equal(t, "earlier snapshot", before, frozen)
}

func TestStormIsBoundedAndHidesNothing(t *testing.T) {
	r := newRig(t, configOf(t, testCodes, testRules)).once(twice).event(ascend.Raised, unlisted, critical)
	for i := range 3 * maxFaults {
		r.event(ascend.Assertion(i%3), 0xB0000000+ascend.FaultCode(i), minor)
	}
	r.event(ascend.Raised, unlisted2, critical).once(twice).separated(true)
	state, _ := r.Snapshot()
	equal(t, "faults kept", len(state.Chips[0].Faults), maxFaults)
	equal(t, "notices kept", len(r.Notices()), maxNotices)
	_, reason := r.Report(0).Verdict(Use{})
	mentions(t, []string{reason}, "AAAA0001", "AAAA0002")
}

func BenchmarkEventToReport(b *testing.B) {
	r := newRig(b, configOf(b, testCodes, testRules))
	for b.Loop() {
		r.raise(restart).Report(0)
		r.Snapshot()
		r.recover(restart).poll(notice)
	}
}

func TestHealthThatNoCodeExplains(t *testing.T) {
	idle, busy := Use{}, Use{InUse: true}
	unreadable := Reading{CodesErr: ascend.StatusInternal, Health: critical}
	stories{
		"codes that cannot be read": func(r *rig) {
			r.read(unreadable).healthy(idle, true).at(5).read(unreadable).healthy(idle, false).healthy(busy, true)
			_, reason := r.Report(0).Verdict(idle)
			mentions(r.t, []string{reason}, "critical", "no fault code")
			r.read(Reading{CodesErr: ascend.StatusInternal}).healthy(idle, true)
		},
		"an empty list, with no code or level made up": func(r *rig) {
			r.poll(major).poll(major).healthy(idle, false).healthy(busy, true).noticed()
			equal(r.t, "class", r.Report(0).Chip, Class{Unhealthy: true})
			equal(r.t, "reset level", r.Report(0).ResetLevel, ascend.NormalNPU)
			r.poll(minor).healthy(idle, true)
		},
		"single readings": func(r *rig) { r.poll(major).poll(notice).poll(major).healthy(idle, true) },
		"a lesser code":   func(r *rig) { r.poll(minor, harmless).read(unreadable).read(unreadable).healthy(idle, false) },
		"a restart and failed reads": func(r *rig) {
			r.poll(major).poll(major).restart().read(Reading{HealthErr: ascend.StatusTimeout}).poll(major).healthy(idle, false)
		},
		"a code that turns up decides": func(r *rig) { r.poll(major).poll(major).poll(major, harmless).healthy(idle, true) },
		"a link that is down":          func(r *rig) { r.link(LinkDown).poll(major).poll(major).healthy(idle, true) },
		"our own reset":                func(r *rig) { r.resetting(true).poll(critical).poll(critical).healthy(idle, true) },
	}.run(t, newRig, configOf(t, testCodes, testRules))
}
