# Over compose.yaml: the nodes share this machine's NVIDIA GPU, or this Jetson's.
x-gpu: &gpu
  image: hecopipe:cuda
  runtime: nvidia # a Jetson refuses `--gpus`
  group_add: [video, "${RENDER_GID:-104}"] # who own a Jetson's GPU
  environment:
    HECOPIPE_DEVICE: cuda

services:
  stage-0:
    <<: *gpu
    build:
      context: ..
      args: {BASE_IMAGE: null, PIP_OPTIONS: null, TORCH_BUILD: "${TORCH_BUILD:-cu130}"}
  stage-1: *gpu
  stage-2: *gpu
  stage-3: *gpu
  worker-0: *gpu
  worker-1: *gpu
  worker-2: *gpu
  worker-3: *gpu
