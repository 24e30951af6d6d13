# Each package is used before the next is installed, so that none hides what another fails to ask for.
ARG BASE
FROM ${BASE}
ENV DEBIAN_FRONTEND=noninteractive
WORKDIR /check
COPY . .
RUN apt-get update -qq \
 && apt-get install -y -qq --no-install-recommends ./tensorops_*.deb >/dev/null \
 && dpkg --listfiles tensorops | grep -F farmhash.copyright \
 && test -d /usr/share/doc/tensorops/licenses/libgrpc-* \
 && ./with-server ./call-each-op \
 && apt-get install -y -qq --no-install-recommends ./libtensorops-dev_*.deb cmake g++ make >/dev/null \
 && cmake -S consumer -B build --log-level=WARNING \
 && cmake --build build \
 && ./with-server build/consumer
