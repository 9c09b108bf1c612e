# The image of deploy/helm/cofferdam: podman build -t registry.example.com/cofferdam:0.1.0 .
FROM rust:1.95-trixie AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY crates crates
RUN cargo build --profile dist --locked -p cofferdam && cargo build --profile dist --locked -p cofferdam-server

FROM debian:trixie-slim
# On the container and gVisor tiers with no image, these are also the programs that a sandbox sees.
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates e2fsprogs qemu-system-x86 runsc \
 && mkdir -p /usr/share/cofferdam /host/proc /host/etc /host/var/lib/dpkg && touch /host/etc/os-release \
 && cd /tmp \
 && apt-get download "$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/.*Depends: //p' | grep -m 1 ^linux-image-)" \
 && mv linux-image-*.deb /usr/share/cofferdam/kernel.deb \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/dist/cofferdam /source/target/dist/cofferdam-server /usr/local/bin/
COPY deploy/container/cofferdam-node /usr/local/bin/
USER 65534:65534
CMD ["cofferdam", "--help"]
