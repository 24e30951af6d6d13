# docker build -t tensorops .
# docker build -t tensorops:cuda --build-arg CUDA=ON .
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS tools
SHELL ["/bin/bash", "-euo", "pipefail", "-c"]
ENV LANG=C.UTF-8
WORKDIR /src
COPY scripts/lib/common.sh scripts/lib/packages.sh scripts/lib/
RUN source scripts/lib/common.sh; ensure_packages "${build_packages[@]}" dpkg-dev file

# NVIDIA's wheels hold the compiler and the static runtime. The links give them the layout of a
# toolkit, which is what nvcc expects.
ARG CUDA=OFF
COPY scripts/requirements/nvcc.txt scripts/requirements/
RUN if [[ $CUDA == ON ]]; then \
      source scripts/lib/common.sh; ensure_venv nvcc; \
      ln -s /src/build/venv/nvcc/lib/python3*/site-packages/nvidia/cu13 /usr/local/cuda; \
      ln -s lib /usr/local/cuda/lib64; \
    fi

FROM tools AS build
SHELL ["/bin/bash", "-euo", "pipefail", "-c"]
ARG CUDA=OFF
ARG CMAKE_ARGS=
COPY . .
RUN source scripts/lib/common.sh; PATH+=:/usr/local/cuda/bin; \
    configure build -DTENSOROPS_TESTS=OFF -DTENSOROPS_CUDA="$CUDA" $CMAKE_ARGS; \
    scripts/package

FROM ${BASE}
COPY --from=build /src/build/packages/tensorops_*.deb /tmp/tensorops.deb
# The package names the libraries that the programs link, and nothing else is installed.
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends /tmp/tensorops.deb \
 && apt-get clean \
 && rm -r /tmp/tensorops.deb /var/lib/apt/lists/* \
 && groupadd --gid 10001 tensorops \
 && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /var/lib/tensorops \
      --shell /usr/sbin/nologin tensorops \
 && install -d -o tensorops -g tensorops /var/lib/tensorops

# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /var/lib/tensorops
VOLUME /var/lib/tensorops
# The server will not start on this address without tokens, client certificates or --allow-anonymous.
ENV TENSOROPS_LISTEN=0.0.0.0:50051 \
    TENSOROPS_METRICS_LISTEN=0.0.0.0:9464 \
    TENSOROPS_STORE=dir:/var/lib/tensorops/maps
EXPOSE 50051 9464
# Loading large maps takes minutes.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m \
  CMD ["tensorops", "health", "--timeout", "4s"]
ENTRYPOINT ["tensorops-server"]
