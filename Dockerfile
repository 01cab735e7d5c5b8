FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /installed

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --uid 8750 rookery \
    && install -d -o rookery -m 700 /rookery/data
COPY --from=build /installed/bin/rookery /usr/local/bin/rookery
USER rookery
# Mount a configuration at /rookery/config.toml. Without one, the built-in copy is used.
WORKDIR /rookery
VOLUME /rookery/data
ENV ROOKERY_SERVER__LISTEN=0.0.0.0:8750
EXPOSE 8750
ENTRYPOINT ["rookery"]
