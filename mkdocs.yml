site_name: trl-components
use_directory_urls: false  # so that site/index.html opens without a server
hooks: [docs/generated_pages.py]
exclude_docs: "*.py*"
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_if_no_docstring: true
            show_source: false
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            # Arguments that belong together share a line, which is not the name of any one.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - Running:
      - runs.md
      - settings.md
      - policies.md
      - reports.md
      - scaling.md
      - gpu.md
  - Your own:
      - environments.md
      - statistics.md
      - actions.md
      - simulators.md
      - composing.md
      - collector.md
      - datasets.md
  - Methods:
      - sac_td3.md
      - dqn.md
      - offline.md
      - iql.md
      - fine_tuning.md
      - rainbow.md
      - pixels.md
      - memory.md
      - goals_language.md
      - vaml.md
      - continual.md
  - Measured:
      - results.md
      - benchmarks.md
  - Inside:
      - architecture.md
      - changelog.md
