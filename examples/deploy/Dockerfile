# The fanin command, as a server. hadolint checks this file, but it has NOT been built or run.
#
#   docker build --file examples/deploy/Dockerfile --tag fanin .
#   docker run --publish 127.0.0.1:8000:8000 --volume ./models:/models:ro fanin

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path crates/fanin-cli --features otlp --root /installed

# It has the C library and CA certificates, and no shell.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /installed/bin/fanin /usr/local/bin/fanin
USER 65532:65532
ENV HF_HOME=/home/nonroot/huggingface
EXPOSE 8000 8001
ENTRYPOINT ["fanin", "serve", "--http=0.0.0.0:8000", "--grpc=0.0.0.0:8001", "--log-format=json"]
CMD ["/models", "--watch"]
