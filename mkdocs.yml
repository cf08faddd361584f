# The manual. `./dev docs` builds it into site/. It loads nothing from other hosts.
site_name: dask-strata
use_directory_urls: false
exclude_docs: "*.py"

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/delays.md
      - tutorials/grids.md
      - tutorials/places.md
      - tutorials/nightly.md
  - Guide:
      - quantiles.md
      - arrays.md
      - preprocessing.md
      - sources.md
      - training.md
      - jobs.md
      - cli.md
      - clusters.md
      - gpus.md
      - deployment.md
  - Reference:
      - reference/index.md
      - reference/data.md
      - reference/readers.md
      - reference/quantiles.md
      - reference/preprocessing.md
      - reference/models.md
      - reference/jobs.md
      - reference/clusters.md
      - Commands: reference/commands.md
  - Background:
      - proof.md
      - formats.md
      - benchmarks.md
      - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
extra_css: [style.css]

markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
