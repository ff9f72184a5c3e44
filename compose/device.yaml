# This Jetson or PC as a paired device. See docs/deployment/jetson.md.
name: hecopipe-device

services:
  device:
    extends: {file: common.yaml, service: service}
    image: hecopipe:node
    build:
      context: ..
      network: host # a Jetson's kernel may lack the iptables table that Docker's bridge needs
      args: [BASE_IMAGE, PIP_OPTIONS, TORCH_BUILD]
    command: ${COMMAND:-join} # start, or join CODE; once it has paired, join alone will do
    network_mode: host # for mDNS, and ports 7470 to 7473
    runtime: ${RUNTIME:-} # nvidia, for a GPU
    user: ${HOST_USER:-1000:1000} # who can write to the work folder
    group_add: ["10001", video, "${RENDER_GID:-104}"] # the volumes' owner, and a Jetson GPU's
    working_dir: /work
    environment:
      HECOPIPE_CERTS: "" # it makes a key of its own
      HECOPIPE_NAME: ${NODE_NAME:-}
      HECOPIPE_DEVICE: ${DEVICE:-auto}
    volumes:
      - state:/state
      - models:/models
      - type: bind # the data and the runs of `docker compose exec device hecopipe train`
        source: ${WORK:-..}
        target: /work
        bind: {create_host_path: false}

volumes:
  state:
  models:
