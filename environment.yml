# What PyPI does not have. `make env` builds .venv from this, then pip adds pyproject.toml.
# These are the CPU builds; `make env TORCH=cuda` takes the CUDA ones.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - detectron2=0.6=*cpu*
  - pytorch=2.10.*=*cpu*
  - torchvision
  - setuptools<82 # detectron2 imports pkg_resources
  - pip
  # For the tests. The Dockerfile leaves out everything from this line on.
  - minio-server
  - kustomize
  - docker-compose
  - actionlint
  - shellcheck
