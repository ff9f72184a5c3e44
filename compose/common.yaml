# What the services of compose.yaml and node.yaml extend.
services:
  service:
    image: hecopipe:cpu
    pull_policy: never # it is built here
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 2m # for the last checkpoint
    logging:
      driver: json-file
      options: {max-size: 10m, max-file: "3"}
    environment:
      HECOPIPE_CERTS: /certs
      HF_TOKEN:
    healthcheck:
      test: [CMD, hecopipe, health]
      interval: 10s
      timeout: 10s
      start_period: 3m
