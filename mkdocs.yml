site_name: tf_optim_extras
site_description: The training tools that Keras 3 lacks, for TensorFlow
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
hooks: [.ci/site_hooks.py]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 2}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [".ci/site_hooks.py:Doctests"]
            filters: ["!^_"]
            heading_level: 2
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
not_in_nav: examples/*
nav:
  - Start:
      - Overview: index.md
      - installing.md
      - choosing.md
      - terms.md
      - migration.md
  - Full-batch training:
      - curve-fit.md
      - quasi-newton.md
      - fit-full-batch.md
      - data.md
      - least-squares.md
      - large-networks.md
      - bounds.md
      - error-bars.md
      - rprop.md
      - tfp-solvers.md
      - stalls.md
  - Learning rates:
      - schedules.md
      - scheduled-optimizer.md
      - step-callback.md
  - With other packages:
      - deepxde.md
      - gpflow.md
      - likelihoods.md
  - In production:
      - saving.md
      - gpu.md
      - distribution.md
      - performance.md
      - limits.md
  - Reference:
      - reference.md
      - changelog.md
  - Development:
      - architecture.md
      - contributing.md
