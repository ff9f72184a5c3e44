# Over compose.yaml: the nodes are other devices, which join by node.yaml.
# They could not reach stages on this machine's Docker network, so those are left out.
services:
  scheduler:
    ports: !override ["7470:7470/tcp", "7470:7470/udp"]
  stage-0: &left-out
    profiles: [one-machine]
  stage-1: *left-out
  stage-2: *left-out
  stage-3: *left-out
