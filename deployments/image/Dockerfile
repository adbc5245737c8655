# The image of build.sh, for those who have Docker. From the repository's root:
#   docker build -f deployments/image/Dockerfile --build-arg VERSION=$(git describe --tags --always) -t NAME:TAG .
FROM golang:1.26-bookworm AS build
ARG VERSION
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=1 go build -trimpath -ldflags="-s -w -X main.version=${VERSION:?give it with --build-arg}" \
    -o /ascend-device-plugin ./cmd/ascend-device-plugin

FROM debian:bookworm-slim
COPY deployments/image/packages deployments/image/users deployments/image/groups deployments/image/folders /tmp/
RUN set -e; \
    apt-get update; \
    xargs -a /tmp/packages apt-get install -y --no-install-recommends; \
    cat /tmp/users >>/etc/passwd; \
    cat /tmp/groups >>/etc/group; \
    while read -r id dir; do install -d -m 750 -o "$id" -g "$id" "/$dir"; done </tmp/folders; \
    if [ -e /lib/ld-linux-aarch64.so.1 ]; then \
        mkdir -p /usr/lib64; \
        ln -sfn ../lib/ld-linux-aarch64.so.1 /usr/lib64/; \
        [ -e /lib64 ] || ln -s usr/lib64 /lib64; \
    fi; \
    ln -s ascend-device-plugin /usr/local/bin/device-plugin; \
    rm -rf /var/lib/apt/lists/* /tmp/*
COPY deployments/image/run_for_310P_1usoc.sh /
COPY LICENSE /usr/share/doc/berth/
COPY --from=build /ascend-device-plugin /usr/local/bin/
ARG VERSION
LABEL org.opencontainers.image.version=$VERSION
ENV LD_LIBRARY_PATH=/usr/local/Ascend/driver/lib64:/usr/local/Ascend/driver/lib64/driver:/usr/local/Ascend/driver/lib64/common
ENTRYPOINT ["/usr/local/bin/ascend-device-plugin"]
