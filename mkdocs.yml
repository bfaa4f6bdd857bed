site_name: keras-advrobust
site_description: Train vision models that stay accurate under noise, blur, domain shift and attack.
use_directory_urls: false  # so that site/index.html opens without a server

theme:
  name: material
  font: false  # the default fonts are loaded from Google
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

# `make docs` turns each warning into a failure.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/reference/hook.py]
exclude_docs: |
  *.py
  __pycache__/

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # read the source, and never import TensorFlow
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true

nav:
  - Home: index.md
  - tutorial.md
  - troubleshooting.md
  - Data and training:
      - detection-data.md
      - ct-data.md
      - recipe.md
      - configuration.md
      - scale.md
  - Evaluation and serving:
      - evaluation.md
      - corruptions.md
      - attacks.md
      - serving.md
  - Python:
      - python-api.md
      - own-model.md
  - Methods:
      - det-advprop.md
      - detectors.md
      - cap.md
      - baselines.md
      - papers.md
  - Measurements:
      - results.md
      - performance.md
      - gpu.md
  - Reference:
      - reference/settings.md
      - reference/detection.md
      - reference/classification.md
      - reference/attacks.md
      - reference/training.md
      - reference/evaluation.md
  - Development:
      - architecture.md
      - extending.md
