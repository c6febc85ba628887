# Each step is an xtask, which installs what it needs and runs the same on any Debian machine.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  xtask:
    name: cargo xtask ${{ matrix.task }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        task: [ebpf --check, lint, test, dist]
    # The tasks install Debian's packages, load eBPF and make network namespaces.
    container:
      image: rust:1.95.0-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup component add clippy rustfmt
      - run: cargo xtask ${{ matrix.task }}
      - if: matrix.task == 'dist'
        uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/dist
          if-no-files-found: error
