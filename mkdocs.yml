site_name: smooth_ot
theme: readthedocs
nav:
  - index.md
  - choosing.md
  - gallery.md
  - smoothing.md
  - training.md
  - distributed.md
  - evaluation.md
  - transport.md
  - moving.md
  - method.md
  - line_and_grid.md
  - wide_flux.md
  - backends.md
  - reference.md
  - api.md
  - benchmarks.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            heading_level: 2
            docstring_options: {warn_missing_types: false}
