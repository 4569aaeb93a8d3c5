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
            # All but the first are hooks for Keras and for the drivers.
            filters: ["!^_", "!^on_", "!^needs_", "!^(start_run|must_precede|rows_at_a_time|step_control|uses_learning_rate)$"]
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
      - start.md
      - migration.md
  - Train on mini-batches:
      - schedules.md
      - scheduled-optimizer.md
  - Train on all the data:
      - keras-models.md
      - own-loss.md
      - least-squares.md
      - other-packages.md
      - stalls.md
  - Fit measurements:
      - curve-fit.md
      - error-bars.md
  - Run it:
      - saving.md
      - platforms.md
      - performance.md
  - Look up:
      - reference.md
      - changelog.md
      - development.md
