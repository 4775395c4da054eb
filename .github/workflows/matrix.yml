name: matrix

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # the newest torch and Intel's compiler change with no commit here

permissions:
  contents: read

jobs:
  cell:
    name: ${{ matrix.cell }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        cell: [lint, workflows, no-triton, interpreter, compile-cuda, compile-rocm, compile-xpu, compile-census, opencl, ipex, newest, package]
    env:
      CELL: ${{ matrix.cell }}
      TORCH: torch --index-url https://download.pytorch.org/whl/cpu
      WORKERS: "4"
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - if: matrix.cell == 'compile-xpu' || matrix.cell == 'compile-census'
        run: sudo apt-get update && sudo apt-get install -y debian-archive-keyring
      - if: matrix.cell == 'workflows'
        run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
          echo "$(go env GOPATH)/bin" >>"$GITHUB_PATH"
      - run: make ci
