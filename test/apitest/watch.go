package apitest

import (
	"context"
	"encoding/json"
	"net/http"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"
)

// openStream starts the answer to a watch. The context ends with its timeout.
func openStream(w http.ResponseWriter, r *http.Request) (ctx context.Context, send func(watch.EventType, any), done func()) {
	seconds, err := strconv.Atoi(r.URL.Query().Get("timeoutSeconds"))
	if err != nil {
		seconds = 1800
	}
	ctx, done = context.WithTimeout(r.Context(), time.Duration(seconds)*time.Second)
	w.Header().Set("Content-Type", "application/json")
	stream := http.NewResponseController(w)
	_ = stream.Flush()
	return ctx, func(event watch.EventType, object any) {
		// A client that has gone shows in the context.
		_ = json.NewEncoder(w).Encode(map[string]any{"type": event, "object": object})
		_ = stream.Flush()
	}, done
}

func (s *Server) watch(w http.ResponseWriter, r *http.Request, request Request) {
	var due []change
	s.mu.Lock()
	next, err := strconv.Atoi(r.URL.Query().Get("resourceVersion"))
	if err != nil {
		next = len(s.history)
		for _, o := range s.selected(request) {
			due = append(due, change{watch.Added, o})
		}
	}
	cuts, expired := s.cuts, next < s.compacted || next > len(s.history)
	s.mu.Unlock()

	ctx, send, done := openStream(w, r)
	defer done()
	if expired {
		send(watch.Error, statusOf(apierrors.NewResourceExpired("too old resource version")))
		return
	}
	for ctx.Err() == nil {
		s.mu.Lock()
		mode, ended, changed := s.mode, s.cuts != cuts, s.changed
		if mode != Hang {
			due, next = append(due, s.history[next:]...), len(s.history)
		}
		s.mu.Unlock()
		if mode == Refuse {
			panic(http.ErrAbortHandler)
		}
		if ended {
			return
		}
		for _, c := range due {
			if c.Object != nil && request.selects(keyOf(c.Object), nodeOf(c.Object)) {
				send(c.Type, c.Object)
			}
		}
		due = nil
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}
