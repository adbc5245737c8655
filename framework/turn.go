package framework

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/berth/berth/framework/internal/sock"
)

const (
	// lockDir is a subfolder, because a starting kubelet clears the top level only.
	lockDir = "berth-locks"

	// rivalPoll is the time between looks at a plugin that we are waiting for.
	// A killed process leaves its socket behind, so there is no event for it.
	rivalPoll = 50 * time.Millisecond
)

// Our sockets are named <stem>.<tag of the resource>.<serial number>.sock.
var ourSocket = regexp.MustCompile(`\.([0-9a-f]{6})\.[0-9a-f]{8}\.sock$`)

func tagOf(name ResourceName) string {
	return fmt.Sprintf("%.3x", sha256.Sum256([]byte(name)))
}

func socketPath(dir, stem string, name ResourceName, serial uint32) string {
	stem = strings.ToValidUTF8(stem[:min(len(stem), stemRoom(dir))], "")
	return filepath.Join(dir, fmt.Sprintf("%s.%s.%08x.sock", stem, tagOf(name), serial))
}

// stemRoom is how much of a stem fits in a socket's path, both as we see it and
// as the kubelet is likely to.
func stemRoom(dir string) int {
	return sock.MaxPath - max(len(dir), len(DefaultPluginDir)) - len("/.123456.12345678.sock")
}

// AwaitTurn blocks while an older plugin answers on "<stem>.sock" in
// cfg.PluginDir, for any stem that matches one of the [filepath.Match] patterns.
// The kubelet's socket and those made by [Run] never match. Call it before
// touching anything that the older plugin also manages; Run does the same by
// itself for each [Resource.Socket].
//
// It returns at once if nobody answers, and within about 100 ms of the older
// plugin's exit. If that plugin vanishes while the kubelet is down or
// restarting, it is given 15 seconds to return. The error is that of ctx, of a
// malformed pattern or of a folder that exists but cannot be read.
func AwaitTurn(ctx context.Context, cfg Config, stems ...string) error {
	cfg = cfg.withDefaults()
	for _, pattern := range stems {
		if _, err := filepath.Match(pattern, ""); err != nil {
			return fmt.Errorf("socket stem %q: %w", pattern, err)
		}
	}
	return outwait(ctx, cfg, func() (string, error) {
		entries, err := os.ReadDir(cfg.PluginDir)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return "", fmt.Errorf("looking for an older plugin: %w", err)
		}
		for _, e := range entries {
			stem, isSocket := strings.CutSuffix(e.Name(), ".sock")
			if !isSocket || e.Name() == sock.Kubelet || ourSocket.MatchString(e.Name()) {
				continue
			}
			matches := func(pattern string) bool { ok, _ := filepath.Match(pattern, stem); return ok }
			if path := filepath.Join(cfg.PluginDir, e.Name()); slices.ContainsFunc(stems, matches) && sock.Answers(path) {
				return path, nil
			}
		}
		return "", nil
	})
}

// outwait blocks until the older plugin whose socket find returns has left.
func outwait(ctx context.Context, cfg Config, find func() (string, error)) error {
	rival, err := find()
	if rival == "" {
		return err
	}
	cfg.Log.WithField("socket", rival).Warn("An older plugin is serving; waiting for it to leave")
	kubeletPath := filepath.Join(cfg.PluginDir, sock.Kubelet)
	liveKubelet := func() sock.ID {
		if !sock.Answers(kubeletPath) {
			return sock.ID{}
		}
		return sock.Identify(kubeletPath)
	}

	kubelet := liveKubelet()
	upset := false // the kubelet has been down or replaced since the rival last answered
	since := time.Now()
	for misses := 0; ; {
		if sleep(ctx, rivalPoll, nil) {
			return ctx.Err()
		}
		if rival, err = find(); err != nil {
			return err
		}
		misses++
		if rival != "" {
			misses, upset, since = 0, false, time.Now()
		}
		if now := liveKubelet(); now != kubelet {
			kubelet, upset, since = now, true, time.Now()
		}
		upset = upset || kubelet == sock.ID{}
		// One miss may be the rival restarting its server.
		if misses > 1 && (!upset || time.Since(since) > cfg.timing.comeback) {
			cfg.Log.Info("The older plugin has left")
			return nil
		}
	}
}

var (
	errTaken      = errors.New("another instance of this plugin serves the resource")
	errDeadFolder = errors.New("the plugin folder is a mount of a deleted folder; only a new container can see its successor")
)

// claim keeps other instances from serving a resource. Its lock outlasts
// registrations and kubelet restarts, and dies with the process.
type claim struct {
	dir  string
	name ResourceName
	file *os.File
}

// lock takes the lock, or makes sure that the file it holds is still the one
// that others would open.
func (c *claim) lock() error {
	path := filepath.Join(c.dir, lockDir, filepath.Base(string(c.name))+"."+tagOf(c.name))
	if c.file != nil {
		held, _ := c.file.Stat()
		if current, err := os.Stat(path); err == nil && os.SameFile(held, current) {
			return nil
		}
		c.release()
	}
	if err := os.Mkdir(filepath.Dir(path), 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		var st syscall.Stat_t
		if errors.Is(err, fs.ErrNotExist) && syscall.Stat(c.dir, &st) == nil && st.Nlink == 0 {
			return errDeadFolder
		}
		return err
	}
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|syscall.O_NOFOLLOW, 0o600)
	if err != nil {
		return err
	}
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		_ = file.Close()
		if errors.Is(err, syscall.EWOULDBLOCK) {
			return errTaken
		}
		return fmt.Errorf("locking %s: %w", path, err)
	}
	c.file = file
	return nil
}

func (c *claim) release() {
	if c.file != nil {
		_ = c.file.Close()
		c.file = nil
	}
}

// sweep removes the resource's dead sockets. A live one belongs to an instance
// whose lock file was deleted or is unusable.
func (c *claim) sweep() error {
	entries, err := os.ReadDir(c.dir)
	if err != nil {
		return err
	}
	tag := tagOf(c.name)
	for _, e := range entries {
		if m := ourSocket.FindStringSubmatch(e.Name()); m != nil && m[1] == tag {
			path := filepath.Join(c.dir, e.Name())
			if sock.Answers(path) {
				return errTaken
			}
			sock.RemoveStale(path)
		}
	}
	return nil
}
