site_name: warmfs
site_description: A fast fsspec filesystem for S3, GCS, Azure and HTTP
use_directory_urls: false  # So that site/index.html works without a server.

theme:
  name: material
  font: false  # Fonts would come from another host.
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - Guides:
      - guides/datasets.md
      - guides/checkpoints.md
      - guides/frameworks.md
      - guides/models.md
      - guides/serving.md
      - guides/offline.md
      - guides/monitoring.md
      - guides/migrating.md
      - guides/libraries.md
  - Help:
      - troubleshooting.md
      - permissions.md
  - Reference:
      - semantics.md
      - reliability.md
      - disk-cache.md
      - performance.md
      - options.md
      - command-line.md
      - checkpoint-format.md
      - snapshot-format.md
      - disk-format.md
  - API:
      - api/warmfs.md
      - api/filesystem.md
      - api/stores.md
      - api/data.md
      - api/checkpoint.md
      - api/frameworks.md
      - api/gfile.md
      - api/paths.md
      - api/cache.md
      - api/metrics.md
  - The project:
      - architecture.md
      - adding-a-store.md
      - Changelog: changelog.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]  # The source is read, not imported, so warmfs need not be installed.
          options:
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false  # They would call the blocking methods asynchronous.
            show_root_heading: true
            show_root_toc_entry: false
            show_source: false
