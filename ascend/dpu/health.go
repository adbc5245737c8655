package dpu

import "time"

// Debounce is how long an interface must stay up, down or absent before that
// counts. It always takes at least two samples.
const Debounce = 10 * time.Second

// Health is the state of a chip's interfaces, taken together.
type Health uint8

const (
	// Healthy means that nothing is known against any of them.
	Healthy Health = iota
	// SubHealthy means that some are down or absent, but not all are down.
	SubHealthy
	// Unhealthy means that every one can be seen and is down.
	Unhealthy
)

func (h Health) String() string {
	switch h {
	case Healthy:
		return "healthy"
	case SubHealthy:
		return "sub-healthy"
	}
	return "unhealthy"
}

// Operational states, in the kernel's words.
const (
	stateUp      = "up"
	stateDown    = "down"
	stateUnknown = "unknown"
	stateAbsent  = "notpresent"
)

// verdict folds the kernel's many ways of being down into one.
func verdict(state string) string {
	if state == stateUp || state == stateUnknown || state == stateAbsent {
		return state
	}
	return stateDown
}

// link is the debounced state of an interface.
type link struct {
	state string
	// since is the first sample that showed state.
	since time.Time
	// latest is the verdict of the samples from latestSince on.
	latest      string
	latestSince time.Time
	wasUp       bool
}

// observe takes a sample. An empty one is no evidence either way.
func (l link) observe(sample string, now time.Time) link {
	if l.state == "" {
		l.state, l.since = stateUnknown, now
	}
	if sample == "" {
		l.latest = ""
		return l
	}
	l.wasUp = l.wasUp || sample == stateUp
	if verdict(sample) != l.latest {
		l.latest, l.latestSince = verdict(sample), now
	}
	switch {
	case l.latest == verdict(l.state):
		l.state = sample
	case now.Sub(l.latestSince) >= Debounce,
		// Neither of these can harm a job, so they need not wait.
		l.state == stateUnknown && sample == stateUp,
		verdict(l.state) == stateDown && sample == stateAbsent:
		l.state, l.since = sample, l.latestSince
	}
	return l
}

// judge rates a chip. An absent interface may be at work in another network
// namespace, so it never helps to make a chip Unhealthy.
func judge(names []string, links map[string]link, before Chip) Chip {
	var chip Chip
	for _, name := range names {
		switch verdict(links[name].state) {
		case stateDown:
			chip.Down = append(chip.Down, name)
			fallthrough
		case stateAbsent:
			chip.Health = SubHealthy
		}
		chip.WasUp = chip.WasUp || links[name].wasUp
		if !isVacancy(name) {
			chip.Interfaces = append(chip.Interfaces, name)
		}
		if since := links[name].since; since.After(chip.Since) {
			chip.Since = since
		}
	}
	if len(chip.Down) == len(names) {
		chip.Health = Unhealthy
	}
	switch chip.Health {
	case Healthy:
		chip.Since = time.Time{}
	case before.Health:
		chip.Since = before.Since
	}
	return chip
}
