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
  - Using it:
      - optimizers.md
      - moving-from-torch.md
      - choosing.md
      - modern.md
      - wrappers.md
      - groups.md
      - roles.md
      - averaging.md
      - sparse.md
      - memory.md
      - checkpoints.md
      - divergence.md
  - In a training setup:
      - configuration.md
      - trainers.md
      - distributed.md
      - machines.md
      - gpu.md
      - performance.md
  - Going further:
      - functional.md
      - own-optimizer.md
      - architecture.md
  - Recipes:
      - bert.md
      - gan.md
      - ppo.md
      - meta-learning.md
  - Reference:
      - reference/steepest.md
      - reference/rules.md
      - reference/functional.md
      - reference/recipes.md
      - reference/integrations.md
