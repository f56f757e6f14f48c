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
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Make room for PyTorch's CUDA builds and vLLM
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - name: Allow direct reads between ranks
        run: sudo sysctl -w kernel.yama.ptrace_scope=0
      - run: .ci/run

  upstream:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        release: [oldest, newest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Allow direct reads between ranks
        run: sudo sysctl -w kernel.yama.ptrace_scope=0
      - run: make test-upstream UPSTREAM=build/upstream-${{ matrix.release }}
