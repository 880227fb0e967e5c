site_name: airflow-labelshift
hooks: [scripts/docs_hooks.py]
not_in_nav: /examples/

theme:
  name: material
  font: false # Pages request nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # Operators and sources have Airflow's `:param:` lines, and the rest NumPy's sections.
            docstring_style: auto
            docstring_options:
              style_order: [sphinx, numpy]
              per_style_options:
                sphinx: {warnings: false} # An operator also describes the arguments that it inherits.
                numpy: {warn_missing_types: false}
            docstring_section_style: list
            heading_level: 3
            members: false
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - Start: [index.md, tutorial.md, deployment.md, connections.md]
  - Connect your data: [data.md, tables.md, models.md, environments.md, segments.md]
  - Connect your outcomes: [outcomes.md, labels.md, delays.md, label-requests.md]
  - costs.md
  - backtest.md
  - Run it on call: [operating.md, runbook.md]
  - How it decides: [method.md, decision.md, benchmarks.md, rules.md]
  - Reference:
      - glossary.md
      - reference/airflow.md
      - operators.md
      - reference/sources.md
      - reference/python.md
      - reference/cli.md
      - stored-files.md
      - reference/stored.md
      - reference/methods.md
  - Contribute: [architecture.md, development.md, changelog.md]
