site_name: slotrae
site_description: Unsupervised object segmentation, reconstruction and editing
strict: true

nav:
  - Quick start: index.md
  - Guides:
      - usage.md
      - discovering.md
      - video.md
      - editing.md
      - studio.md
      - training.md
      - scaling.md
      - evaluating.md
      - models.md
      - extending.md
      - reproducing.md
  - Specifications:
      - images.md
      - formats.md
      - metrics.md
      - method.md
  - Measurements:
      - results.md
      - performance.md
      - model-card.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/api.md
      - reference/nn.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # no requests to a font server
  features: [content.code.copy, navigation.sections]
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true

hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [src]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
