site_name: maxjax
site_description: The functional tensor API of MAX, on JAX
use_directory_urls: false  # so that site/ can be read without a server
exclude_docs: "_*"
hooks: [docs/_hooks.py]
watch: [README.md, maxjax]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.indexes, navigation.tabs, toc.follow]
  palette: {primary: blue grey, accent: deep orange}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/_signatures.py]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_"]
            line_length: 80
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Guides:
      - tensors.md
      - graphs.md
      - sizes.md
      - modules.md
      - ecosystem.md
      - checkpoints.md
      - language-models.md
      - generation.md
      - saved-models.md
      - cpu-kernels.md
      - kernels.md
      - gpu.md
      - collectives.md
      - collectives-command.md
      - performance.md
      - architecture.md
  - Notebooks:
      - notebooks/tour.md
      - notebooks/flax.md
      - notebooks/graphs.md
      - notebooks/kernels.md
      - notebooks/collectives.md
  - Porting:
      - porting.md
      - differences.md
      - libraries/tensorflow-scala.md
      - libraries/dl4s.md
      - libraries/maidenx.md
  - Reference:
      - reference/index.md
      - Functions (F):
          - reference/creation.md
          - reference/arithmetic.md
          - reference/mathematics.md
          - reference/logic.md
          - reference/reductions.md
          - reference/shapes.md
          - reference/indexing.md
          - reference/linear-algebra.md
          - reference/networks.md
          - reference/signals.md
          - reference/control.md
          - reference/collectives.md
      - reference/tensor.md
      - reference/driver.md
      - reference/graph.md
      - reference/graph-ops.md
      - reference/graph-nn.md
      - reference/graph-nn-language.md
      - reference/porting.md
      - reference/engine.md
      - reference/nn.md
      - reference/models.md
      - reference/random.md
      - reference/custom.md
      - reference/errors.md
