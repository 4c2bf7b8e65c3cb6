# The checks of `make lint`, by the versions that `make install` has put into .venv.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(training|data_utils|d3)/.*\.py$|^pyproject\.toml$
        pass_filenames: false
      - id: import-contracts
        name: import contracts
        entry: .venv/bin/lint-imports
        language: system
        files: ^(training|data_utils|d3)/.*\.py$|^pyproject\.toml$
        pass_filenames: false
