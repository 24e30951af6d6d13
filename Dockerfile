# docker build -t tensorops .
# docker build -t tensorops:cuda --build-arg CUDA=ON .
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS tools
SHELL ["/bin/bash", "-euo", "pipefail", "-c"]
# The authorities that the downloads from PyPI and conda-forge trust.
ARG CA_FILE=/etc/ssl/certs/ca-certificates.crt
ENV LANG=C.UTF-8 PIP_CERT=${CA_FILE} SSL_CERT_FILE=${CA_FILE}
WORKDIR /src
COPY scripts/lib/common.sh scripts/lib/conda_install.py scripts/lib/install.sh \
     scripts/lib/toolchain.sh scripts/lib/
COPY scripts/requirements/arrow.txt scripts/requirements/conda*.txt scripts/requirements/
RUN source scripts/lib/common.sh; ensure_packages ccache; ensure_toolchain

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
    compile build tensorops-server tensorops_cli; \
    pinned cmake --install build --component programs --strip --prefix /image/usr; \
    cp --parents /etc/ssl/certs/ca-certificates.crt /image

FROM ${BASE}
COPY --from=build /image /
RUN tensorops-server --version && tensorops --version \
 && groupadd --gid 10001 tensorops \
 && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /var/lib/tensorops \
      --shell /usr/sbin/nologin tensorops \
 && install -d -o tensorops -g tensorops /var/lib/tensorops

# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /var/lib/tensorops
VOLUME /var/lib/tensorops
# The server will not start on these addresses without tokens, client certificates or --allow-anonymous.
ENV TENSOROPS_LISTEN=0.0.0.0:50051 \
    TENSOROPS_HTTP_LISTEN=0.0.0.0:8000 \
    TENSOROPS_METRICS_LISTEN=0.0.0.0:9464 \
    TENSOROPS_STORE=dir:/var/lib/tensorops/maps
EXPOSE 50051 8000 9464
# Loading large maps takes minutes.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m \
  CMD ["tensorops", "health", "--timeout", "4s"]
ENTRYPOINT ["tensorops-server"]
