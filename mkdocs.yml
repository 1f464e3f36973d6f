site_name: inputfns
site_description: Fast, exact input for TensorFlow, with an Estimator and WALS matrix factorization
use_directory_urls: false # so that site/index.html works without a server

theme:
  name: mkdocs
  highlightjs: false # it would load from a CDN; Pygments colours the code instead
  navigation_depth: 2
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 2
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            filters: ["!^_", "^__(call|len|getitem)__$"]

nav:
  - Start:
      - Tutorial: index.md
      - Recipes: recipes.md
      - Coming from tf.data, Hugging Face or Grain: coming-from.md
  - Input:
      - Factories and options: input.md
      - Guarantees: guarantees.md
      - Files: files.md
      - CSV and JSON: text-files.md
      - Data from Python: python-data.md
      - Types, nulls and filters: types.md
      - "Steps: from rows to examples": steps.md
      - From a table to a training set: training-sets.md
      - Resuming, and data that grows: resuming.md
  - Models:
      - Serving and scoring: serving.md
      - Estimator: estimator.md
      - Old programs: migration.md
      - WALS: wals.md
      - WALSModel: wals-model.md
  - Scale:
      - Shards: shards.md
      - Graphs on placeholders: from-graph.md
      - Clusters: clusters.md
      - Performance: performance.md
  - API:
      - Input: api/input.md
      - Estimator: api/estimator.md
      - Exporting and stopping early: api/exporting.md
      - WALS: api/wals.md
      - Shards: api/shards.md
  - Project:
      - Stored formats: formats.md
      - Changelog: changelog.md
      - Contributing: contributing.md
