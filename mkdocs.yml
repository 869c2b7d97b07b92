site_name: jaxnn
site_dir: build/manual
theme: readthedocs
nav:
  - Start:
      - command-line.md
      - from-ncnn.md
  - Run a model:
      - running.md
      - tasks.md
      - detection.md
      - language-models.md
      - jax.md
  - Check it:
      - evaluation.md
      - inspecting.md
      - verifying.md
  - Train it:
      - datasets.md
      - sound.md
      - text.md
      - embeddings.md
      - poses-and-masks.md
      - fine-tuning.md
  - Make it smaller:
      - shrinking.md
      - pruning.md
      - quantisation.md
  - Write it for a runtime:
      - exporting.md
      - from-nnx.md
      - from-linen.md
      - from-equinox.md
      - from-keras.md
      - ncnn.md
      - tflite.md
      - onnx.md
      - microcontrollers.md
  - Figures:
      - Speed: performance.md
      - Accuracy: measurements.md
  - Reference:
      - api.md
      - index.md
      - layers.md
      - operators.md
      - limits.md
      - development.md
exclude_docs: |
  *.py
  __pycache__
validation:
  nav:
    omitted_files: warn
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
