package framework

import (
	"path/filepath"
	"strings"
	"sync"

	"github.com/fsnotify/fsnotify"

	"github.com/berth/berth/framework/internal/sock"
)

// folder turns events in the plugin folder into hints to look at it again.
// Nothing relies on them: they only make the next look come sooner.
type folder struct {
	path    string
	watcher *fsnotify.Watcher // nil if the host has none to spare
	relay   sync.WaitGroup

	kubelet signal // kubelet.sock may be new
	sockets signal // any socket may have come or gone
}

func watchFolder(cfg Config) *folder {
	f := &folder{path: cfg.PluginDir}
	if cfg.timing.noEvents {
		return f
	}
	w, err := fsnotify.NewWatcher()
	if err != nil {
		cfg.Log.WithError(err).Warn("Cannot watch the plugin folder; polling it instead")
		return f
	}
	f.watcher = w
	f.relay.Go(func() {
		for {
			select {
			case e, open := <-w.Events:
				if !open {
					return
				}
				if filepath.Base(e.Name) == sock.Kubelet && e.Has(fsnotify.Create) {
					f.kubelet.fire()
				}
				if strings.HasSuffix(e.Name, ".sock") || e.Name == f.path {
					f.sockets.fire()
				}
			case <-w.Errors: // Events were lost.
				f.kubelet.fire()
				f.sockets.fire()
			}
		}
	})
	return f
}

// rewatch points the watch at whichever folder has the path now.
func (f *folder) rewatch() {
	if f.watcher != nil {
		_ = f.watcher.Add(f.path) // Polling covers a folder that is missing or cannot be watched.
	}
}

func (f *folder) close() {
	if f.watcher != nil {
		_ = f.watcher.Close()
	}
	f.relay.Wait()
}
