# Build from the repository's root:
#   docker build -f deploy/Dockerfile -t hybridsched .
#   docker build -f deploy/Dockerfile -t hybridsched:cuda13 --build-arg EXTRAS='[cuda13]' .
# The CUDA libraries come as wheels, so both images share one base; add `--gpus all` to `docker run`.
ARG BASE=python:3.12-slim
FROM ${BASE}

ARG EXTRAS=""
WORKDIR /opt/hybridsched
COPY pyproject.toml README.md LICENSE deploy/health.py ./
COPY hybridsched hybridsched
COPY workers workers
COPY examples examples
RUN pip install --no-cache-dir ".${EXTRAS}" \
    && groupadd --gid 10001 hybridsched \
    && useradd --uid 10001 --gid 10001 --create-home --home-dir /var/lib/hybridsched hybridsched

# A number, since Kubernetes cannot tell from a name that it is not root.
USER 10001:10001
# Calibrations and compiled kernels go under HOME, so one volume keeps them with the state.
ENV HOME=/var/lib/hybridsched \
    DASK_HYBRIDSCHED__SERVICE__STATE=/var/lib/hybridsched/state \
    DASK_HYBRIDSCHED__SERVICE__HOST=0.0.0.0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /var/lib/hybridsched
EXPOSE 8786 8787
HEALTHCHECK --start-period=5m --timeout=15s CMD ["python", "/opt/hybridsched/health.py"]
ENTRYPOINT ["hybridsched"]
CMD ["serve"]
