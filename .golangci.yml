version: "2"

run:
  build-tags: [e2e]
  allow-serial-runners: true

linters:
  default: standard
  enable:
    - bodyclose
    - depguard
    - errorlint
    - forbidigo
    - gochecknoglobals
    - gochecknoinits
    - gocritic
    - misspell
    - nolintlint
    - revive
    - unconvert
    - unparam
  settings:
    depguard:
      rules:
        framework:
          files: ["**/framework/**"]
          deny:
            - {pkg: github.com/berth/berth/ascend, desc: the framework knows no vendor}
            - {pkg: github.com/berth/berth/vendors, desc: the framework knows no vendor}
        framework-root:
          files: ["**/framework/*.go", "**/framework/internal/**"]
          deny:
            - {pkg: k8s.io/client-go, desc: a plugin that needs no API server must not pay for one}
            - {pkg: github.com/NVIDIA, desc: it forces cgo}
            - {pkg: C$, desc: the framework builds with CGO_ENABLED=0}
        ascend:
          files: ["**/ascend/**", "!**/vendors/**"]
          deny:
            - {pkg: github.com/berth/berth/framework, desc: ascend has no kubelet in it}
            - {pkg: github.com/berth/berth/vendors, desc: imports go from vendors to ascend}
            - {pkg: k8s.io/kubelet, desc: ascend has no kubelet in it}
        clientset:
          files: [$all, "!$test"]
          deny:
            - {pkg: k8s.io/client-go/kubernetes, desc: it doubles resident memory; use rest with a core/v1 scheme}
    errcheck:
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
    forbidigo:
      forbid:
        - {pattern: '^(os\.Exit|signal\.Notify.*|log\.Fatal.*)$', msg: only main exits or handles signals}
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    rules:
      - {path: '(main|_test)\.go$', linters: [forbidigo]}

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/berth/berth]
