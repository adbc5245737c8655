package status

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// answerLimit is shorter than the timeouts of the chart's probes.
const answerLimit = 8 * time.Second

// ErrNoSocket says that nothing listens on the socket. A plugin may be running
// all the same, since it goes on without one.
var ErrNoSocket = errors.New("no plugin answers")

// SocketPath is where the plugin with that state folder listens.
func SocketPath(stateDir string) string { return filepath.Join(stateDir, "status.sock") }

// Client talks to the plugin with a state folder. Errors are meant for the operator.
type Client struct{ StateDir string }

// Status asks for a Report.
func (c Client) Status(ctx context.Context) (Report, error) {
	var report Report
	body, err := c.ask(ctx, http.MethodGet, "/status", nil)
	if err != nil {
		return report, err
	}
	return report, json.Unmarshal(body, &report)
}

// Live fails only on evidence that the plugin is stuck: it says so, or accepts
// and never answers. Without a socket there is none, and a restart would not mend
// the folder, so the verdict is then a note and no error.
func (c Client) Live(ctx context.Context) (verdict string, err error) {
	verdict, err = c.say(ctx, http.MethodGet, "/live", nil)
	if errors.Is(err, ErrNoSocket) {
		return "taken to be live, although " + err.Error(), nil
	}
	return verdict, err
}

// Ready fails unless the plugin says that it is ready.
func (c Client) Ready(ctx context.Context) (verdict string, err error) {
	return c.say(ctx, http.MethodGet, "/ready", nil)
}

// Cordon keeps new pods from a chip. Like the other orders it returns the outcome.
func (c Client) Cordon(ctx context.Context, chip, reason string) (string, error) {
	return c.say(ctx, http.MethodPost, "/cordon", url.Values{"chip": {chip}, "reason": {reason}})
}

// Uncordon ends a chip's cordon or manual separation.
func (c Client) Uncordon(ctx context.Context, chip string) (string, error) {
	return c.say(ctx, http.MethodPost, "/uncordon", url.Values{"chip": {chip}})
}

// Raise gives a simulated chip a fault.
func (c Client) Raise(ctx context.Context, chip, code, severity string) (string, error) {
	return c.say(ctx, http.MethodPost, "/raise", url.Values{"chip": {chip}, "code": {code}, "severity": {severity}})
}

// Clear ends a simulated chip's fault.
func (c Client) Clear(ctx context.Context, chip, code string) (string, error) {
	return c.say(ctx, http.MethodPost, "/clear", url.Values{"chip": {chip}, "code": {code}})
}

func (c Client) say(ctx context.Context, method, path string, form url.Values) (string, error) {
	body, err := c.ask(ctx, method, path, form)
	return line(body), err
}

func line(body []byte) string { return printable(strings.Join(strings.Fields(string(body)), " ")) }

func (c Client) ask(ctx context.Context, method, path string, form url.Values) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	socket := SocketPath(c.StateDir)
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if errors.Is(err, syscall.EAGAIN) {
		return nil, fmt.Errorf("the plugin accepts no more connections: %w", err)
	} else if err != nil {
		return nil, fmt.Errorf("%w (%w); if one is running, see its log, or name its folder with --state-dir or BERTH_STATE_DIR", ErrNoSocket, err)
	}
	defer conn.Close()

	request, err := http.NewRequestWithContext(ctx, method, "http://plugin"+path, strings.NewReader(form.Encode()))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	transport := http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) { return conn, nil }}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return nil, fmt.Errorf("the plugin on %s gave no answer: %w", socket, err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		return nil, errors.New(line(body))
	}
	return body, err
}
