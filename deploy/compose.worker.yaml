# The workers of a further host. docs/operating.md has the commands.
name: hybridsched-worker

services:
  hybridsched:
    image: hybridsched
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command:
      - worker
      - ${SCHEDULER:?give the address for workers, such as tls://HOST:8786}
      - --credentials
      - /etc/hybridsched/worker
    network_mode: host # other workers reach these on ports that are chosen at the start
    volumes:
      - type: bind # a copy of the service's worker folder, which user 10001 must own
        source: /etc/hybridsched/worker
        target: /etc/hybridsched/worker
        read_only: true
        bind:
          create_host_path: false
      - home:/var/lib/hybridsched
      - /tmp
    healthcheck:
      disable: true # the command restarts its workers, and exits when they cannot join
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    restart: unless-stopped
    stop_grace_period: 30s

volumes:
  home:
