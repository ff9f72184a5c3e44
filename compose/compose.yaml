# A whole cluster on one machine. See docs/deployment/docker.md.
name: hecopipe

x-service: &service
  extends: {file: common.yaml, service: service}
  depends_on:
    certs: {condition: service_completed_successfully}

x-node: &node
  <<: *service
  depends_on:
    scheduler: {condition: service_started} # and so it is stopped last
  environment:
    HECOPIPE_SCHEDULER: scheduler:7470
    HECOPIPE_LISTEN: 0.0.0.0:7471
    HECOPIPE_THREADS: ${THREADS:-1}

x-worker: &worker
  <<: *node
  profiles: [workers]

services:
  certs:
    extends: {file: common.yaml, service: service}
    build:
      context: ..
      args: [BASE_IMAGE, PIP_OPTIONS]
    # The key is readable by its group, which `train` is in.
    entrypoint: [sh, -c, "hecopipe certs --if-missing /certs && chmod g+r /certs/tls.key"]
    volumes: [certs:/certs]
    network_mode: none
    restart: "no"
    healthcheck: {disable: true}

  scheduler:
    <<: *service
    command: [scheduler]
    environment:
      HECOPIPE_LISTEN: 0.0.0.0:7470
      HECOPIPE_METRICS_LISTEN: 0.0.0.0:9470
    ports: ["127.0.0.1:7470:7470"]
    volumes: [scheduler:/state, models:/models, "certs:/certs:ro"]

  stage-0:
    <<: *node
    command: [node, --role=stage, --name=stage-0]
    volumes: [stage-0:/state, models:/models, "certs:/certs:ro"]
  stage-1:
    <<: *node
    command: [node, --role=stage, --name=stage-1]
    volumes: [stage-1:/state, models:/models, "certs:/certs:ro"]
  stage-2:
    <<: *node
    command: [node, --role=stage, --name=stage-2]
    volumes: [stage-2:/state, models:/models, "certs:/certs:ro"]
  stage-3:
    <<: *node
    command: [node, --role=stage, --name=stage-3]
    volumes: [stage-3:/state, models:/models, "certs:/certs:ro"]

  worker-0:
    <<: *worker
    command: [node, --role=worker, --name=worker-0]
    volumes: [worker-0:/state, models:/models, "certs:/certs:ro"]
  worker-1:
    <<: *worker
    command: [node, --role=worker, --name=worker-1]
    volumes: [worker-1:/state, models:/models, "certs:/certs:ro"]
  worker-2:
    <<: *worker
    command: [node, --role=worker, --name=worker-2]
    volumes: [worker-2:/state, models:/models, "certs:/certs:ro"]
  worker-3:
    <<: *worker
    command: [node, --role=worker, --name=worker-3]
    volumes: [worker-3:/state, models:/models, "certs:/certs:ro"]

  dashboard:
    <<: *service
    command: [dashboard, "--scheduler=scheduler:7470", "--listen=0.0.0.0:7480"]
    ports: ["127.0.0.1:7480:7480"]
    volumes: ["certs:/certs:ro"]
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:7480/health")

  # `docker compose run --rm train ...`, with paths below the folder that you are in.
  train:
    <<: *service
    profiles: [train]
    entrypoint: [hecopipe, train, "--scheduler=scheduler:7470"]
    depends_on:
      scheduler: {condition: service_healthy}
    user: ${HOST_USER:-1000:1000}
    group_add: ["10001"]
    working_dir: /work
    volumes: ["${PWD:-.}:/work", "models:/models:ro", "certs:/certs:ro"] # it merges into a cached base
    restart: "no"
    healthcheck: {disable: true}

  # `MODEL=runs/faq API_KEY=... docker compose up serve`, with a run below the folder that you are in.
  serve:
    <<: *service
    profiles: [serve]
    command: [serve, "--scheduler=scheduler:7470", "--listen=0.0.0.0:7490"]
    depends_on:
      scheduler: {condition: service_healthy}
    environment:
      HECOPIPE_MODEL: ${MODEL:-}
      HECOPIPE_API_KEY: ${API_KEY:-}
    user: ${HOST_USER:-1000:1000}
    group_add: ["10001"]
    working_dir: /work
    ports: ["127.0.0.1:7490:7490"]
    volumes: ["${PWD:-.}:/work:ro", "certs:/certs:ro"]
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:7490/health")

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [prometheus]
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["../monitoring:/etc/prometheus:ro", prometheus:/prometheus]
    healthcheck:
      test: [CMD, promtool, check, ready]

volumes:
  certs:
  models:
  prometheus:
  scheduler:
  stage-0:
  stage-1:
  stage-2:
  stage-3:
  worker-0:
  worker-1:
  worker-2:
  worker-3:
