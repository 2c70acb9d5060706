# From the repository's root: docker build --file deploy/Dockerfile --tag ballast .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path crates/tower-ballast-cli --root /out && mkdir /out/state

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=build /out/bin/ballast /usr/local/bin/ballast
COPY --from=build --chown=65532:65532 /out/state /var/lib/ballast
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
# For a policy with keys or governance. Name the volume, so that the next container has the same store.
ENV BALLAST_STORE=/var/lib/ballast/.ballast/state.db
VOLUME /var/lib/ballast
WORKDIR /var/lib/ballast
EXPOSE 8080 9090
ENTRYPOINT ["ballast"]
CMD ["proxy", "/etc/ballast", "--listen", "0.0.0.0:8080", "--admin", "0.0.0.0:9090"]
