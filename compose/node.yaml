# This Jetson or PC as a node of a scheduler elsewhere. See docs/deployment/docker.md.
name: hecopipe-node

services:
  node:
    extends: {file: common.yaml, service: service}
    image: hecopipe:node
    build:
      context: ..
      network: host # a Jetson's kernel may lack the iptables table that Docker's bridge needs
      args: [BASE_IMAGE, PIP_OPTIONS, TORCH_BUILD]
    command: [node]
    network_mode: host # the others reach it at this device's address, port 7471, TCP and UDP
    runtime: ${RUNTIME:-} # nvidia, for a GPU
    user: ${HOST_USER:-1000:1000} # who can read the certificates
    group_add: ["10001", video, "${RENDER_GID:-104}"] # the volumes' owner, and a Jetson GPU's
    environment:
      HECOPIPE_SCHEDULER: ${SCHEDULER:?set SCHEDULER to its HOST:PORT}
      HECOPIPE_LISTEN: 0.0.0.0:7471
      HECOPIPE_NAME: ${NODE_NAME:-}
      HECOPIPE_DEVICE: ${DEVICE:-auto}
    volumes:
      - state:/state
      - models:/models
      - type: bind
        source: ${CERTS:-../certs}
        target: /certs
        read_only: true
        bind: {create_host_path: false}

volumes:
  state:
  models:
