# The manual as a site: `python tasks.py docs` builds it into site/.
site_name: maskrl
site_description: Reinforcement learning where not every action is allowed
use_directory_urls: false  # So that the pages also open as local files.
strict: true

theme:
  name: readthedocs
  highlightjs: false  # It would come from another host. Pygments colours the code instead.
  navigation_depth: 3
extra_css: [mkdocs/style.css]
hooks: [docs/mkdocs/hooks.py]
exclude_docs: |
  /mkdocs/*.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /repository/

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
      # Commands have no prompt, so Pygments would grey them out as output.
      extend_pygments_lang: [{name: console, lang: text}]
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_attribute_values: false
            separate_signature: true
            show_signature_annotations: true
            line_length: 80
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            filters: ["!^_"]
            show_if_no_docstring: true
            docstring_section_style: list
            # Docstrings describe several arguments on one line: "env, env_config: As for `PPO`."
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}

nav:
  - index.md
  - Getting started:
      - tutorial.md
      - algorithms.md
      - migrating.md
      - gallery.md
  - Your problem:
      - masks.md
      - structured.md
      - sets.md
      - simulators.md
      - teams.md
      - games.md
  - Training:
      - training.md
      - q-learning.md
      - networks.md
      - scaling.md
      - diagnosing.md
  - Logged data:
      - logs.md
      - formats.md
      - estimates.md
  - Using a policy:
      - policies.md
      - serving.md
      - export.md
  - Reference:
      - reference.md
      - settings.md
      - errors.md
      - platforms.md
      - benchmarks.md
      - architecture.md
