name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # Everything, at the pinned versions.
  pinned:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python tasks.py test

  # The oldest versions that pyproject.toml allows.
  floors:
    strategy:
      matrix:
        extra: ["", onnx]
    runs-on: ubuntu-latest
    timeout-minutes: 40
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python benchmarks/floors.py ${{ matrix.extra }}

  # The installed package with the newest dependencies, without the peers that some platforms lack.
  platforms:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install .
      - run: python examples/taxi.py
      - run: python -m pip install ".[open-spiel,pettingzoo]" pandas psutil pytest scipy
      - run: >-
          python -m pytest -q tests/spec tests/kernels tests/networks tests/engine tests/policy
          tests/cli tests/test_stored.py tests/report/test_progress.py tests/test_devices.py
          tests/data/test_reading.py tests/data/test_sources.py tests/data/test_rllib_packed.py
          tests/evaluation/test_record.py tests/training/test_trainer.py tests/training/test_offline.py
          tests/algorithms/ppo/test_finetune.py tests/workers/test_parallel_collector.py
          tests/workers/test_ray_modules.py tests/training/test_data_parallel.py
