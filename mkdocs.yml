site_name: hurdlemix
site_description: Hurdle generalised linear mixed models for Python
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 3
extra_css: [theme/tables.css]
hooks: [docs/theme/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Home: index.md
  - Start:
      - tutorial.md
      - model.md
      - reading.md
      - from-r.md
  - Worked examples:
      - example-costs.md
      - example-trial.md
      - example-index.md
      - example-microbiome.md
  - Build a model:
      - data.md
      - formulas.md
      - families.md
      - random-effects.md
      - time.md
      - space.md
      - smooths.md
      - problems.md
  - Use a fit:
      - inference.md
      - intervals.md
      - surveys.md
      - resampling.md
      - checking.md
      - comparing.md
      - many.md
      - saving.md
      - command-line.md
      - ecosystem.md
  - Reference:
      - api.md
      - saved-format.md
      - limits.md
      - validation.md
      - speed.md
      - architecture.md

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            line_length: 100
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
