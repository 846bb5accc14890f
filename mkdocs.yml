site_name: trio-acp-harness
theme:
  name: readthedocs
  highlightjs: true
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
            members_order: __all__
nav:
  - Tutorial: index.md
  - Topics:
      - turns.md
      - sessions.md
      - agents.md
      - permissions.md
      - sandbox.md
      - prompts.md
      - mcp.md
      - remote.md
      - tracing.md
      - reviewer.md
  - Interfaces:
      - cli.md
      - http.md
      - blocking.md
      - testing.md
  - Reference:
      - api.md
      - limits.md
      - performance.md
      - architecture.md
      - java.md
