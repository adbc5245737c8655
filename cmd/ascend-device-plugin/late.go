package main

import (
	"sync"

	"github.com/berth/berth/ascend"
)

// lateDriver is a driver whose library is not installed yet. Init, which comes
// before any other call, fails until it is.
type lateDriver struct {
	ascend.Driver
	open func() (ascend.Driver, error)
	// mu is for Close, the one method that may overlap another.
	mu sync.Mutex
}

func (l *lateDriver) Init() error {
	if l.Driver == nil {
		driver, err := l.open()
		if err != nil {
			return err
		}
		l.mu.Lock()
		l.Driver = driver
		l.mu.Unlock()
	}
	return l.Driver.Init()
}

func (l *lateDriver) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.Driver == nil {
		return nil
	}
	return l.Driver.Close()
}
