# Runs each suite of scripts/test as a job of its own, so that each has a runner's whole disk.
name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  list:
    runs-on: ubuntu-24.04
    outputs:
      suites: ${{ steps.list.outputs.suites }}
    steps:
      - uses: actions/checkout@v5
      - id: list
        working-directory: scripts/suites
        run: echo "suites=$(jq --compact-output --null-input '$ARGS.positional' --args -- *)" >>"$GITHUB_OUTPUT"

  suite:
    needs: list
    strategy:
      fail-fast: false
      matrix:
        suite: ${{ fromJSON(needs.list.outputs.suites) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # The suites install Debian's packages and make network namespaces. Killed ranks need reaping.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init
    env:
      SUITE: ${{ matrix.suite }}
      # No test is timed, so builds may be quick rather than the programs.
      CARGO_INCREMENTAL: 0
      CARGO_PROFILE_DEV_DEBUG: 0
      CARGO_PROFILE_RELEASE_CODEGEN_UNITS: 16
      CARGO_PROFILE_RELEASE_LTO: "off"
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
          post-cleanup: none
      - name: Prepare the container
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          rustup component add clippy rustfmt
          scripts/install-packages dataset-fashion-mnist python3 python3-venv
      - run: scripts/test "$SUITE"
