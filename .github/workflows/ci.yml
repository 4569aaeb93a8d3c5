name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.12", command: .ci/run}
          - {python: "3.12", command: 'pip install -e ".[dev]" && .ci/studies'}
          - {python: "3.11", command: .ci/versions oldest}
          - {python: "3.13", command: .ci/versions newest}
          - {python: "3.13", command: pip install build && .ci/install sdist git kept cpu}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.command }}
