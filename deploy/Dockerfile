# From the repository's root:
#   docker build -f deploy/Dockerfile -t baton:0.1.0 .
#   docker build -f deploy/Dockerfile -t baton:0.1.0-gpu --build-arg EXTRAS=gpu .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
ARG EXTRAS=""
RUN apt-get update && apt-get install -y --no-install-recommends g++
WORKDIR /source
COPY pyproject.toml CMakeLists.txt README.md LICENSE ./
COPY csrc csrc
COPY src src
RUN python -m venv /opt/baton && /opt/baton/bin/pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"

FROM ${BASE}
ARG EXTRAS=""
# Triton compiles a launcher in C for each kernel at run time.
RUN case "$EXTRAS" in *gpu*) \
      apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/* ;; \
    esac
RUN useradd --uid 10001 --user-group --home-dir /cache baton && install -d -o baton -g baton /cache
COPY --from=build /opt/baton /opt/baton

# Downloaded models and compiled GPU kernels go under HOME. Only it and /tmp are written.
ENV PATH=/opt/baton/bin:$PATH HOME=/cache BATON_HOST=0.0.0.0
USER 10001:10001
WORKDIR /cache
EXPOSE 8000
ENTRYPOINT ["baton"]
CMD ["serve"]
