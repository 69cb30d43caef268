# The hooks run the tools that `make lint` installs, so their versions are CI's.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, jupyter]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^tenzr_lab/
        pass_filenames: false
      - id: lint-imports
        name: layers
        entry: .venv/bin/lint-imports
        language: system
        files: ^tenzr_lab/
        pass_filenames: false
