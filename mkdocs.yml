site_name: jaxnn
site_dir: build/manual
theme: readthedocs
exclude_docs: |
  *.py
  __pycache__
validation:
  links:
    not_found: info  # The notebooks are outside docs/.
    anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/doctests.py]
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            docstring_options:
              warn_missing_types: false
markdown_extensions:
  - tables
  - pymdownx.superfences
