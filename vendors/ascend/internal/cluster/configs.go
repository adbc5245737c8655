package cluster

import (
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/ascend/health"
	"github.com/berth/berth/ascend/mindcluster"
)

// FaultConfig is the ConfigMap of fault tables.
type FaultConfig struct {
	// Revision is 0 until there has been an answer, and grows when the rest
	// changes. A failed read changes nothing.
	Revision int
	// Found is false if the server says that there is no such object. An offline
	// edge proxy says the same of one that exists.
	Found bool
	Data  map[string]string
}

// FaultConfig returns the fault tables as last seen.
func (l *Link) FaultConfig() FaultConfig { return l.faultConfig.get() }

type faultConfig struct {
	mu   sync.Mutex
	last FaultConfig
}

func newFaultConfig(l *Link, cfg Config) *faultConfig {
	f := &faultConfig{}
	followOne(l, cfg, target{"configmaps", mindcluster.Namespace, mindcluster.FaultConfigName}, f.interval, func(o *configMap, _ time.Time) {
		last := f.get()
		next := FaultConfig{Revision: last.Revision + 1, Found: o != nil}
		if o != nil {
			next.Data = o.Data
		}
		if last.Revision > 0 && next.Found == last.Found && maps.Equal(next.Data, last.Data) {
			return
		}
		f.mu.Lock()
		f.last = next
		f.mu.Unlock()
		cfg.Changed()
	})
	return f
}

func (f *faultConfig) get() FaultConfig {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.last
}

func (f *faultConfig) interval() time.Duration {
	interval, _ := health.PollInterval(f.get().Data) // Whoever reads the tables reports a bad value.
	return interval
}

// SlowNodeEnv returns the variables for slow-node detection, from memory. There
// are none if the feature is off, or its ConfigMap is unread, missing or broken.
func (l *Link) SlowNodeEnv() map[string]string {
	if env := l.slowNode.env.Load(); env != nil {
		return *env
	}
	return nil
}

type slowNode struct {
	env atomic.Pointer[map[string]string]
}

func newSlowNode(l *Link, cfg Config) *slowNode {
	s := &slowNode{}
	if !cfg.SlowNode {
		return s
	}
	var reported string
	followOne(l, cfg, target{"configmaps", mindcluster.Namespace, mindcluster.SlowNodeName}, every(configPoll), func(o *configMap, _ time.Time) {
		if o == nil {
			s.env.Store(nil)
			return
		}
		env, err := mindcluster.SlowNodeEnv(o.Data)
		if err != nil && reported != o.Metadata.ResourceVersion {
			reported = o.Metadata.ResourceVersion
			cfg.Log.WithError(err).Warnf("ConfigMap %s cannot be read; containers get no slow-node variables", o.Metadata.Name)
		}
		s.env.Store(&env)
	})
	return s
}
