name: CI

on:
  push:
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    name: Linux, Python ${{ matrix.python }}, ${{ matrix.command }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", command: .ci/run }
          - { python: "3.10", command: scripts/test }
          - { python: "3.12", command: TENSORFLOW=2.18 scripts/test }
          - { python: "3.12", command: 'TENSORFLOW=2.18 scripts/test -m "" tests/cures tests/keras_2' }
          - { python: "3.13", command: scripts/test }
          - { python: "3.14", command: scripts/test }
          - { python: "3.12", command: KERAS=3.12 scripts/test }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.command }}

  installs:
    name: Wheel, sdist and git installs
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: scripts/check-installs

  nightly:
    name: Nightly TensorFlow and Keras
    if: github.event_name == 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: |
          python -m pip install ".[test]"
          python -m pip uninstall --yes tensorflow keras
          python -m pip install tf-nightly keras-nightly
      - run: python -m pytest --numprocesses 2 --quiet tests/private tests/trainer tests/resume tests/tracing

  windows:
    name: Windows
    runs-on: windows-2025
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install ".[test]"
      - run: python -m safetrain info
      - run: python -m safetrain run --patch --checkpoint-dir run examples/digits.py
      - run: python -m pytest --quiet tests/trainer/test_parity.py tests/state/test_load_weights.py

  macos:
    name: macOS arm64, ${{ matrix.name }}
    runs-on: macos-15
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: CPU, extras: test }
          - { name: Metal, extras: "test,metal" }
    # A hosted Mac's GPU is virtual, and Apple's plugin may refuse it.
    continue-on-error: ${{ matrix.name == 'Metal' }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install ".[${{ matrix.extras }}]"
      - name: The real footprint probe, the hard limit and isolation
        run: python scripts/check_mac.py
      - name: The same results as Keras
        run: python -m pytest --quiet tests/trainer/test_parity.py
