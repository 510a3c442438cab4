# From the sources, at the top of the repository:
#   docker build --file deploy/Dockerfile --tag tidelog .
# From a binary, with no image to pull:
#   deploy/image/build target/release/tidelog

# Either `scratch`, or an image with a glibc that is no older than the build's.
ARG BASE_IMAGE=scratch
ARG BUILD_IMAGE=rust:1.95-slim-bookworm

FROM ${BASE_IMAGE} AS runtime
LABEL org.opencontainers.image.title=Tidelog org.opencontainers.image.licenses=Apache-2.0
ENV PATH=/usr/local/bin:/usr/bin:/bin
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
# Metadata node, bookie, broker, and a broker's port for Kafka clients.
EXPOSE 7630 7640 7650 9092
ENTRYPOINT ["tidelog"]
CMD ["--help"]

# The context of this stage is a folder that deploy/image/stage has filled. It comes before `build`, because the
# builder without BuildKit runs every stage up to its target.
FROM runtime AS prebuilt
COPY . /
WORKDIR /var/lib/tidelog

FROM ${BUILD_IMAGE} AS build
ARG BASE_IMAGE
WORKDIR /src
COPY . .
RUN cargo build --release --locked && deploy/image/stage target/release/tidelog "$BASE_IMAGE" /staged

FROM runtime
COPY --from=build /staged /
WORKDIR /var/lib/tidelog
