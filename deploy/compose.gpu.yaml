# Adds every GPU of the host to compose.yaml or compose.worker.yaml. It needs NVIDIA's container
# toolkit. For a driver older than 580, change cuda13 to cuda12.
services:
  hybridsched:
    image: hybridsched:cuda13
    build:
      args:
        EXTRAS: "[cuda13]"
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
