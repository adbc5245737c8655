package node

import (
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/ascend/dpu"
	"github.com/berth/berth/ascend/mindcluster"
)

// Topic groups problems that are found together. It is the reason of their Events.
type Topic string

const (
	topicLoad      Topic = "StateNotLoaded"
	topicSave      Topic = "StateNotSaved"
	topicHardware  Topic = "DriverQueryFailed"
	topicPoll      Topic = "HealthNotRead"
	topicEvents    Topic = "NoFaultEvents"
	topicStuck     Topic = "DriverStuck"
	topicTables    Topic = "FaultTableProblem"
	topicNoTable   Topic = "NoFaultTable"
	topicLinks     Topic = "LinkStateUnknown"
	topicSwitches  Topic = "SwitchesNotRead"
	topicSetup     Topic = "DriverSetupFailed"
	topicOwners    Topic = "HoldersUnknown"
	topicVNPUs     Topic = "VNPUNotRemoved"
	topicStrangers Topic = "VNPUOfUnknownOrigin"
	topicSkipped   Topic = "VNPUNotOffered"
	topicUnmapped  Topic = "ChipsOfPodUnknown"
	topicRanks     Topic = "RankTopologyProblem"
	topicDPUs      Topic = "DPUProblem"
	topicDPUsDown  Topic = "DPUDown"
	topicRAS       Topic = "RASFileProblem"
)

// passing reports whether a topic's problems are too common on a sound node, or
// too quickly over, to deserve an Event.
func (t Topic) passing() bool { return t == topicOwners || t == topicLinks }

// report replaces the problems of a topic, and tells of those that are new. It
// needs n.mu.
func (n *Node) report(t Topic, problems ...string) {
	log, before := n.log.WithField("topic", string(t)), n.problems[t]
	emitted := false
	for _, problem := range problems {
		if slices.Contains(before, problem) {
			continue
		}
		log.Warn(problem)
		// Events are rationed, and those about faults matter more.
		if n.link != nil && !n.config.Preview && !t.passing() && !emitted {
			n.link.Emit(mindcluster.NewEvent(string(t), problem, time.Now()))
			emitted = true
		}
	}
	if len(before) > 0 && len(problems) == 0 {
		log.Info("The problem is over")
	}
	if !slices.Equal(before, problems) {
		n.problems[t] = problems
		n.changed.raise()
	}
}

// complain is report for a caller that does not hold n.mu.
func (n *Node) complain(t Topic, errs ...error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.report(t, texts(errs...)...)
}

func texts(errs ...error) []string {
	var texts []string
	for _, err := range errs {
		if err != nil {
			texts = append(texts, err.Error())
		}
	}
	return texts
}

// logChanges tells of each chip whose standing has changed.
func (n *Node) logChanges(previous, next *State) {
	var down, skipped []string
	for _, chip := range next.Chips {
		name := next.Names.Chip(chip.Physical)
		if next.DPUs.Chips[chip.Physical].Health == dpu.Unhealthy {
			down = append(down, "all network interfaces of "+string(name)+" are down")
		}
		for _, vnpu := range n.unknownVNPUs(chip.Chip) {
			skipped = append(skipped, fmt.Sprintf("vNPU %d of %s is not offered: %q with %d cores is no known template", vnpu.ID, name, vnpu.Template, vnpu.Cores))
		}
		before := Chip{Healthy: true}
		if previous != nil {
			before, _ = previous.Chip(chip.Physical)
		}
		if before.Healthy == chip.Healthy && before.Refusal == chip.Refusal {
			continue
		}
		log := n.log.WithField("chip", name)
		if len(chip.Holders) > 0 {
			log = log.WithField("holders", chip.Holders)
		}
		switch {
		case !chip.Healthy:
			log.Warnf("Unhealthy: %s", chip.Refusal)
			// The fault's own Event has MindCluster's text, which names no pod.
			if before.Healthy && len(chip.Holders) > 0 && n.link != nil && !n.config.Preview {
				n.link.Emit(mindcluster.NewEvent("ChipFailedUnderPod", fmt.Sprintf("%s, which %s holds, is Unhealthy: %s", name, chip.Holders[0], chip.Refusal), next.At))
			}
		case chip.Refusal != "":
			log.Warnf("Left to its present job, and refused to new ones: %s", chip.Refusal)
		default:
			log.Info("Healthy")
		}
	}
	n.report(topicDPUsDown, down...)
	n.report(topicSkipped, skipped...)
	n.report(topicStrangers, n.strangers(next)...)
	var unknown []string
	for _, grant := range next.Grants {
		if !unmapped(grant) || !n.owners.sawPods {
			continue
		}
		if pod, cached := grant.Owner.In(next.Pods); cached {
			unknown = append(unknown, fmt.Sprintf("the annotations of pod %s/%s do not tell which chips it holds, so no other pod gets any", pod.Namespace, pod.Name))
		}
	}
	n.report(topicUnmapped, slices.Compact(unknown)...)
}
