site_name: steepest
site_description: PyTorch's optimizers, each written once as a rule and compiled to one fused kernel
strict: true
theme:
  name: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]
nav:
  - index.md
  - Start:
      - start/install.md
      - start/from-torch.md
      - start/from-other-libraries.md
      - start/first-rule.md
  - Guides:
      - guides/choosing.md
      - guides/clipping.md
      - guides/learning-rates.md
      - guides/averaging.md
      - guides/memory.md
      - guides/embeddings.md
      - guides/checkpoints.md
      - guides/distributed.md
      - guides/trainers.md
      - guides/divergence.md
  - Extend:
      - extend/rules.md
      - extend/wrappers.md
      - extend/functional.md
  - Recipes:
      - recipes/pretraining.md
      - recipes/bert.md
      - recipes/gan.md
      - recipes/ppo.md
      - recipes/meta-learning.md
  - Reference:
      - API:
          - reference/api/steepest.md
          - reference/api/rules.md
          - reference/api/functional.md
          - reference/api/recipes.md
          - reference/api/integrations.md
      - reference/compatibility.md
      - reference/differences.md
      - reference/formats.md
      - reference/benchmarks.md
      - reference/comparison.md
      - reference/platforms.md
      - Details:
          - reference/optimizers.md
          - reference/options.md
          - reference/wrappers.md
          - reference/roles.md
          - reference/low-precision.md
          - reference/step-in-backward.md
          - reference/sparse.md
          - reference/loading.md
          - reference/distributed.md
          - reference/trainers.md
          - reference/configuration.md
  - Internals:
      - internals/architecture.md
      - internals/backends.md
      - internals/gpu.md
      - internals/source.md
