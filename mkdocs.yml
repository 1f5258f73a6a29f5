# `make site` builds this. tools/build_site.py gathers the pages, which keep their places in the repository.
site_name: gradgauge
docs_dir: !ENV MANUAL_PAGES
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
strict: true
validation:
  anchors: warn
  unrecognized_links: warn
not_in_nav: results/
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [suite]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members: false
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
nav:
  - README.md
  - Check a model: [docs/checking.md, docs/reproducers.md, docs/hunting.md]
  - Watch a run: [docs/watching.md]
  - Compare torch releases: [docs/releases.md, results/findings/README.md]
  - Compile derivatives: [docs/compiling-derivatives.md, docs/engines.md, docs/dry-run.md]
  - Export: [docs/exporting.md]
  - Track and sweep: [docs/history.md, docs/sweeps.md, docs/extending.md]
  - Read the benchmark: [docs/benchmark.md, docs/dashboard.md]
  - Method and reference:
      - docs/probes.md
      - docs/verdicts.md
      - docs/results.md
      - docs/figures.md
      - docs/hardware.md
      - docs/python.md
      - CHANGELOG.md
  - Contribute: [CONTRIBUTING.md, docs/architecture.md]
