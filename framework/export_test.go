package framework

import "time"

// Timing lets tests shorten waits. Zero fields keep their defaults.
type Timing struct {
	Poll, Register, Send, Comeback time.Duration
	NoEvents                       bool
}

func (c Config) With(t Timing) Config {
	c.timing = timing{poll: t.Poll, register: t.Register, send: t.Send, comeback: t.Comeback, noEvents: t.NoEvents}
	return c
}
