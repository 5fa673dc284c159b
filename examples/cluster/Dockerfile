# An image with the `halay` command, examples/mnist and Fashion-MNIST. From the repository's root:
#
#     docker build -f examples/cluster/Dockerfile -t halay-mnist .

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked -p halay-cli -p mnist

# Halay needs no MPI, ssh or other package at run time.
FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends dataset-fashion-mnist \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/release/halay /src/target/release/mnist /usr/local/bin/
COPY examples/cluster/run-mnist /usr/local/bin/
USER 1000:1000
CMD ["halay", "run", "-np", "2", "mnist", "--data", "/usr/share/datasets/fashion-mnist"]
