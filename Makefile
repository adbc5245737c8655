# docs/testing.md says what each target needs.

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null)
ARCH ?= $(shell go env GOARCH)
IMAGE ?= berth-ascend:$(VERSION)
GOLANGCI_LINT ?= golangci-lint
SEED ?= 1
STEPS ?= 1000
export VERSION

.PHONY: build test test-arm64 lint e2e bench chaos image dist manifests

build:
	go build -ldflags '-X main.version=$(VERSION)' -o bin/ ./cmd/...

test:
	go test -race ./...

# The driver's ABI differs between the two architectures.
test-arm64:
	CC=aarch64-linux-gnu-gcc GOARCH=arm64 CGO_ENABLED=1 go test -exec 'qemu-aarch64 -L /usr/aarch64-linux-gnu' ./ascend/dcmi/...

lint:
	go vet -tags e2e ./...
	$(GOLANGCI_LINT) run --build-tags e2e ./...

e2e:
	test/e2e/run.sh

bench:
	go test -run '^$$' -bench . ./test/bench

chaos:
	CHAOS_SEED=$(SEED) CHAOS_STEPS=$(STEPS) go test -count=1 -v -timeout 0 ./test/chaos

image:
	deployments/image/build.sh $(ARCH) $(IMAGE) dist/berth-ascend_$(ARCH).tar

dist:
	deployments/dist.sh

manifests:
	deployments/render.sh
