# The service and this host's workers. They are one container because they share memory, which
# takes one PID namespace. docs/operating.md has the commands.
name: hybridsched

services:
  hybridsched:
    image: hybridsched
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [serve]
    environment:
      # Named, so that the service never starts without tokens, whatever its host is.
      DASK_HYBRIDSCHED__SERVICE__CREDENTIALS: /var/lib/hybridsched/state/credentials
    network_mode: host # workers of other hosts reach ours on ports that are chosen at the start
    volumes:
      - home:/var/lib/hybridsched
      - /tmp # arrays that exceed the memory wait here, so it is no tmpfs
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    restart: unless-stopped
    stop_grace_period: 60s

volumes:
  home:
