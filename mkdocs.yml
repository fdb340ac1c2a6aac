site_name: virtex-pipeline
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/site_hooks.py]

theme:
  name: material
  font: false # the site loads nothing from other servers
  features: [navigation.tabs, navigation.sections, content.code.copy, search.highlight]

plugins: [search]
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation: # `mkdocs build --strict` fails on each of these
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Guides:
      - Getting started:
          - install.md
          - tutorial.md
          - own-captions.md
          - choosing.md
          - api.md
      - Data:
          - datasets.md
          - inspect.md
          - growing.md
          - text.md
      - Training:
          - pretraining.md
          - adapt.md
          - fast.md
          - web.md
          - plan.md
          - training-longer.md
          - sweeps.md
          - study.md
          - reproduce.md
      - Using a backbone:
          - own-tasks.md
          - detection.md
          - predict.md
          - search.md
          - captioning.md
          - export.md
          - report.md
      - Operating:
          - cluster.md
          - docker.md
          - kubernetes.md
          - slurm.md
          - storage.md
          - outputs.md
          - logs.md
          - disk.md
  - Reference:
      - Interface:
          - commands.md
          - config.md
          - api-reference.md
      - Data and training:
          - inputs.md
          - images.md
          - backbones.md
          - pretraining-reference.md
          - sweeps-reference.md
          - compilation.md
      - Using a backbone:
          - transfer.md
          - own-tasks-reference.md
          - detection-reference.md
          - predict-reference.md
          - search-reference.md
          - captioning-reference.md
          - export-reference.md
          - report-reference.md
      - Operating:
          - cluster-reference.md
          - docker-reference.md
          - storage-reference.md
          - faults.md
          - formats.md
      - Development:
          - architecture.md
  - Measurements:
      - adapt-study.md
      - fast-study.md
      - web-study.md
      - captioning-study.md
      - performance.md
      - scale.md
  - changelog.md
