# On top of compose.yaml: the CUDA image, and one worker that holds all of the machine's GPUs.
services:
  head:
    image: virtex:cuda
    build:
      args: {TORCH: cuda}
  mlflow:
    image: virtex:cuda
  worker:
    image: virtex:cuda
    deploy:
      replicas: 1
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
