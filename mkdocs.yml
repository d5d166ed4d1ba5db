site_name: skelbbc
site_description: Attack skeleton action classifiers, harden them without retraining, and measure the result.
strict: true
exclude_docs: tools/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # no request leaves the reader's browser
  features: [content.code.copy, navigation.footer, navigation.tabs]

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # the anchors that GitHub makes

nav:
  - Start:
      - index.md
      - results.md
      - upgrading.md
      - credits.md
      - development.md
  - Tutorials:
      - tutorials/first-report.md
      - tutorials/fall-detector.md
      - tutorials/published-checkpoint.md
  - Guides:
      - Data:
          - guides/data.md
          - guides/datasets.md
          - guides/own-data.md
      - Models:
          - guides/train.md
          - guides/checkpoints.md
          - guides/own-model.md
      - Attack and measure:
          - guides/attack.md
          - guides/render.md
          - guides/transfer.md
          - guides/evaluate.md
      - Defend:
          - guides/defend.md
          - guides/certify.md
          - guides/deploy.md
      - Research:
          - guides/compare.md
          - guides/reproduce.md
          - guides/images.md
          - guides/scale.md
          - guides/python.md
          - guides/extend.md
  - Concepts:
      - concepts/threat-models.md
      - concepts/why-attacks-fail.md
      - concepts/certificates.md
      - concepts/bbc.md
  - Reference:
      - reference/commands.md
      - reference/conventions.md
      - reference/attacks.md
      - reference/defenses.md
      - reference/bbc.md
      - reference/diagnostics.md
      - reference/formats.md
      - Python:
          - reference/python.md
          - reference/python/skelbbc.md
          - reference/python/attacks.md
          - reference/python/defenses.md
          - reference/python/evaluation.md
          - reference/python/classifiers.md
          - reference/python/classifiers.images.md
          - reference/python/datasets.md
          - reference/python/training.md
          - reference/python/motion.md
          - reference/python/image.md
          - reference/python/runs.md
          - reference/python/viz.md
          - reference/python/viz.report.md
