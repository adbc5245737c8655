package status

import (
	"net"
	"net/http"
	"sync"

	"golang.org/x/time/rate"
)

// maxCallers bounds the memory that rate limits take.
const maxCallers = 1024

// Healthz is MindCluster's liveness endpoint. Its rate limit holds for each
// caller alone, or anyone could have the kubelet's probe refused and us killed.
func Healthz(live func() error) http.Handler {
	var mu sync.Mutex
	limits := map[string]*rate.Limiter{}
	allow := func(caller string) bool {
		mu.Lock()
		defer mu.Unlock()
		if limits[caller] == nil {
			if len(limits) == maxCallers {
				clear(limits)
			}
			limits[caller] = rate.NewLimiter(1, 5)
		}
		return limits[caller].Allow()
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		refuse := func(code int) { http.Error(w, http.StatusText(code), code) }
		switch caller, _, _ := net.SplitHostPort(r.RemoteAddr); {
		case r.URL.Path != "/":
			refuse(http.StatusNotFound)
		case r.Method != http.MethodGet:
			w.Header().Set("Allow", http.MethodGet)
			refuse(http.StatusMethodNotAllowed)
		case !allow(caller):
			refuse(http.StatusTooManyRequests)
		default:
			answer(w, "ok", live())
		}
	})
}
