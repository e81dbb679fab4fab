# Simulated engines under steady traffic, with no GPU: docker compose -f deploy/compose/demo.yaml up --build
name: pd-router-demo
include: [common.yaml]

x-image: &image
  build: {context: ../.., dockerfile: deploy/Dockerfile}
  restart: unless-stopped

services:
  router:
    <<: *image
    command: [serve, --discover, --engine-state-uri, "redis://redis:6379/0"]
    environment:
      PD_ROUTER_ADMIN_API_KEY: ${PD_ROUTER_ADMIN_API_KEY:-demo}
    ports: ["127.0.0.1:30000:30000"]
    depends_on: [redis]

  engines:
    <<: *image
    network_mode: service:router  # simulated engines listen only on loopback
    entrypoint: [python, -m, router.simulation.server]
    command: [--roles, prefill, prefill, decode, decode, decode, --state-uri, "redis://redis:6379/0"]

  traffic:
    <<: *image
    command: [replay, "http://router:30000", --workload, mixed, --rate, "0.5"]  # starts again when it ends
    depends_on: [engines]
