package main

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io/fs"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
)

const socketName = "plugins/berth-ascend/status.sock"

func TestCommandsFindThePrivateSocket(t *testing.T) {
	h := newHost(t)
	h.env = []string{stateDirEnv + "=" + h.path("state")}
	h.start()
	info, err := os.Stat(h.path("state/status.sock"))
	h.must(err)
	if info.Mode() != fs.ModeSocket|0o600 {
		t.Errorf("the socket's mode is %v", info.Mode())
	}
	bare := exec.CommandContext(h.ctx, os.Getenv(binaryEnv), "status")
	bare.Env = h.env
	output, err := bare.Output()
	h.must(err)
	h.contains(string(output), "Ascend910-7", "huawei.com/Ascend910 is registered", "SIMULATED", "faultCode.json: built-in")

	h.env = nil
	h.contains(h.exits(1, "status"), h.path(socketName), stateDirEnv)
	h.exits(0, "--state-dir", h.path("state"), "probe", "ready")
	h.exits(0, "probe", "ready", "--state-dir", h.path("state"))
	h.exits(0, "uncordon", "Ascend910-0", "--state-dir", h.path("state"))
	h.must(os.Symlink("state", h.path("berth-ascend")))
	h.exits(0, "status", "--plugin-dir", h.root)
}

func TestHostRootComesFromTheEnvironmentUnlessGiven(t *testing.T) {
	h := newHost(t)
	h.env = []string{hostRootEnv + "=" + h.path("other")}
	h.contains(h.exits(1), h.path(libraryDir))
	cmd := h.command()
	cmd.Args = strings.Fields(strings.Replace(strings.Join(cmd.Args, " "), "--host-root="+h.path("host"), "", 1))
	output, _ := cmd.CombinedOutput()
	h.contains(string(output), h.path("other/usr/local/dcmi"))
}

func TestCordonOutlivesAKilledPlugin(t *testing.T) {
	h := newHost(t)
	p := h.start()
	h.contains(h.exits(0, "cordon", "Ascend910-5", "--reason", "风扇 100% loud & hot"), "Ascend910-5 is cordoned")
	h.exits(0, "cordon", "--reason=first", "Ascend910-6")
	h.awaitHealthy(6)
	p.stop(syscall.SIGKILL)
	h.must(h.kubelet.AwaitGone(h.ctx, res910))
	h.contains(h.exits(0, "probe", "live"), "taken to be live")

	h.start()
	if chip := h.status().Chips[5]; chip.Healthy || chip.Reason != "cordoned" || chip.Why != "it is cordoned: 风扇 100% loud & hot" {
		t.Errorf("got %+v", chip)
	}
	h.contains(h.exits(0, "status"), "uncordon Ascend910-5", "it is cordoned: first")
	h.contains(h.exits(0, "uncordon", "Ascend910-5"), "is uncordoned")
	h.contains(h.exits(0, "uncordon", "Ascend910-5"), "neither cordoned nor separated")
	h.awaitHealthy(7)
}

func TestBadOrdersChangeNothing(t *testing.T) {
	h := newHost(t)
	p := h.start()
	for _, reason := range []string{"two\nlevel=error lines", "\x1b[2Jgone", "\u009b2J", "turned\u202eround", "caf\xe9", strings.Repeat("x", 201)} {
		h.contains(h.exits(1, "cordon", "Ascend910-1", "--reason", reason), "one line of printable UTF-8, of at most 200")
	}
	h.contains(h.exits(1, "cordon", "Ascend910-1", "--reason", strings.Repeat("x", 20000)), "too large")
	h.contains(h.exits(1, "cordon", "Ascend910-8"), `no chip "Ascend910-8", only Ascend910-0, `)
	h.contains(h.exits(1, "fault", "raise", "Ascend910-8", "1"), "no chip")
	h.contains(h.exits(1, "fault", "raise", "Ascend910-1", "fire"), "hex digits")
	h.contains(h.exits(1, "fault", "raise", "Ascend910-1", "1", "--severity", "dire"), "notice, minor, major, critical")
	if chip := h.status().Chips[1]; chip.State != "free" || strings.Contains(p.log(), "operator's order") {
		t.Errorf("got %+v", chip)
	}
}

func TestSimulatedFaultShowsInStatusAndMetrics(t *testing.T) {
	h := newHost(t)
	url := h.start("--metrics-address=127.0.0.1:0").metricsURL()
	h.exits(0, "fault", "raise", "Ascend910-1", "0xa0000001", "--severity=minor")
	h.exits(0, "fault", "raise", "Ascend910-2", "80E18402")
	h.awaitHealthy(7)
	h.exits(0, "probe", "live")
	h.contains(h.exits(0, "status"), "A0000001", "fault 80E18402 (SeparateNPU)")
	_, err := h.kubelet.Allocate(h.ctx, res910, "Ascend910-2")
	if err == nil {
		t.Error("the faulty chip was given out")
	}
	_, metrics := h.fetch(http.DefaultClient, http.MethodGet, url+"/metrics")
	h.contains(metrics,
		`berth_ascend_device{device="Ascend910-2",reason="fault",state="unhealthy"} 1`,
		`berth_call_errors_total{method="Allocate",resource="huawei.com/Ascend910"} 1`,
		`berth_registrations_total{resource="huawei.com/Ascend910"} 1`)
	for _, path := range []string{"/metrics", "/cordon?chip=Ascend910-0", "/status"} {
		if code, _ := h.fetch(http.DefaultClient, http.MethodPost, url+path); code < http.StatusBadRequest {
			t.Errorf("POST %s over TCP: %d", path, code)
		}
	}
	h.exits(0, "fault", "clear", "Ascend910-2", "80E18402")
	h.awaitHealthy(8)
}

func TestProbesFollowTheIncumbentAndTheKubelet(t *testing.T) {
	h := newHost(t)
	incumbent, err := net.Listen("unix", h.path("plugins/Ascend910.sock"))
	h.must(err)
	defer incumbent.Close()
	h.launch("--simulate=910B").awaitLog("An older plugin is serving")
	if r := h.status(); r.Phase != "waiting-for-plugin" || !r.Live || !r.Ready || len(r.Chips) > 0 {
		t.Errorf("got %+v", r)
	}
	h.exits(0, "probe", "live")
	h.exits(0, "probe", "ready")

	h.must(incumbent.Close())
	h.awaitHealthy(8)
	h.kubelet.Stop()
	h.eventually("readiness to fail", func() bool { return !h.status().Ready })
	h.contains(h.exits(1, "probe", "ready"), "huawei.com/Ascend910 is not registered")
	h.exits(0, "probe", "live")
	h.must(h.kubelet.Restart())
	h.eventually("readiness", func() bool { return h.status().Ready })
}

func TestSecondInstanceLeavesTheSocketAloneUntilItHasTheLock(t *testing.T) {
	h := newHost(t)
	first := h.start()
	second := h.launch("--simulate=910B")
	second.awaitLog("Waiting for another instance")
	h.awaitPhase("serving")
	first.stop(syscall.SIGTERM)
	second.awaitLog("Registered with the kubelet")
	h.awaitPhase("serving")
}

func TestServesAndStaysLiveWithoutASocket(t *testing.T) {
	for name, dir := range map[string]string{"unusable folder": "file/state", "long path": strings.Repeat("d", 120)} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t)
			h.write("file", "")
			h.env = []string{stateDirEnv + "=" + h.path(dir)}
			h.start().awaitLog("cannot serve status")
			h.contains(h.exits(0, "probe", "live"), "taken to be live")
			h.contains(h.exits(1, "probe", "ready"), "no plugin answers")
		})
	}
}

func TestLivenessFailsForAFrozenProcess(t *testing.T) {
	h := newHost(t)
	p := h.start()
	h.must(p.cmd.Process.Signal(syscall.SIGSTOP))
	defer func() { h.must(p.cmd.Process.Signal(syscall.SIGCONT)) }()
	h.contains(h.exits(1, "probe", "live"), "gave no answer")
}

func TestHealthEndpointWaitsForItsPort(t *testing.T) {
	h := newHost(t)
	taken, port := h.takePort()
	p := h.start("--enable-healthz", "--healthz-address="+port)
	h.contains(h.exits(0, "status"), "NoHealthzPort")
	h.must(taken.Close())
	p.awaitLog("Serving liveness probes")
	if code, body := h.fetch(http.DefaultClient, http.MethodGet, "http://127.0.0.1:"+port); code != http.StatusOK || body != "ok" {
		t.Errorf("got %d %q", code, body)
	}
	if text := h.exits(0, "status"); strings.Contains(text, "NoHealthzPort") {
		t.Errorf("the problem is still shown:\n%s", text)
	}
}

func TestHealthEndpointOverTLS(t *testing.T) {
	h := newHost(t)
	lender := httptest.NewTLSServer(nil) // Its certificate is for 127.0.0.1.
	lender.Close()
	key, err := x509.MarshalPKCS8PrivateKey(lender.TLS.Certificates[0].PrivateKey)
	h.must(err)
	h.write("key", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
	h.write("cert", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: lender.Certificate().Raw})))
	port := h.freePort()
	h.start("--enable-healthz", "--healthz-address="+port, "--tls-cert-file="+h.path("cert"), "--tls-private-key-file="+h.path("key")).
		awaitLog("Serving liveness probes")
	if code, body := h.fetch(lender.Client(), http.MethodGet, "https://127.0.0.1:"+port); code != http.StatusOK || body != "ok" {
		t.Errorf("got %d %q", code, body)
	}
	old := lender.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
	old.MinVersion, old.MaxVersion = tls.VersionTLS10, tls.VersionTLS11
	if conn, err := tls.Dial("tcp", "127.0.0.1:"+port, old); err == nil {
		_ = conn.Close()
		t.Error("TLS 1.1 was accepted")
	}
}
