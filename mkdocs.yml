site_name: uncertainty-suite
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Start here: index.md
  - Tutorials:
      - tutorials/pretrained-model.md
      - tutorials/table.md
      - tutorials/forecasts.md
  - guard.md
  - Models:
      - stochastic-models.md
      - ensembles.md
      - packed-ensembles.md
      - no-dropout.md
      - quantifiers.md
      - regression.md
  - Strange inputs:
      - monitors.md
      - tuning.md
      - benchmark.md
      - datasets.md
      - drift.md
      - after-deployment.md
  - Decisions:
      - judging.md
      - calibration.md
      - maps.md
      - deployment.md
  - Reference:
      - figures.md
      - api.md
      - uncertainty-wizard.md
      - architecture.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_source: false
            show_bases: false
            show_root_full_path: false
            merge_init_into_class: true
            extensions: [docs/fence_doctests.py]
            docstring_options:  # arguments with one meaning share a line
              warn_unknown_params: false
              warn_missing_types: false
              returns_multiple_items: false
              returns_named_value: false
exclude_docs: "*.py"
