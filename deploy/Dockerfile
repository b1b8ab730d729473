# Build from the repository's root:
#   docker build -f deploy/Dockerfile -t hybridsched .
#   docker build -f deploy/Dockerfile -t hybridsched:cuda13 --build-arg EXTRAS='[cuda13]' .
# The CUDA libraries come as wheels, so both images share one base; add `--gpus all` to `docker run`.
FROM python:3.12-slim

ARG EXTRAS=""
WORKDIR /opt/hybridsched
COPY pyproject.toml README.md LICENSE ./
COPY hybridsched hybridsched
COPY workers workers
COPY examples examples
RUN pip install --no-cache-dir ".${EXTRAS}" && useradd --create-home hybridsched

USER hybridsched
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT ["hybridsched"]
CMD ["run", "examples/ising_10x10.yaml"]
