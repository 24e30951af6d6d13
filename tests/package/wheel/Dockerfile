ARG BASE
FROM ${BASE} AS user
ARG CA_FILE=/etc/ssl/certs/ca-certificates.crt
ENV DEBIAN_FRONTEND=noninteractive PIP_CERT=${CA_FILE} SSL_CERT_FILE=${CA_FILE}
RUN apt-get update -qq \
 && apt-get install -y -qq --no-install-recommends ca-certificates git python3-venv >/dev/null \
 && ! command -v cc \
 && useradd --create-home user
USER user
WORKDIR /home/user
RUN python3 -m venv venv

FROM user AS build
COPY --chown=user repository repository
RUN venv/bin/pip wheel --quiet --no-deps --wheel-dir wheel "git+file://$PWD/repository"

FROM user
COPY --from=build /home/user/wheel .
COPY scores.py .
RUN venv/bin/pip install --quiet "$(echo ./*.whl)[onnx]" \
 && venv/bin/python scores.py \
 && venv/bin/tensorops --version
