# The tests on real machines of each kind. This workflow has been linted, but has not run yet.
name: Test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: Swatinem/rust-cache@v2
      - name: Test the library
        shell: bash
        # Without this variable, a test that lacks a tool is skipped.
        run: env -u CI cargo test --all-features --no-fail-fast
      - name: Test the command
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update && sudo apt-get install -y libjemalloc-dev
          env -u CI cargo test -p cargo-leakhound --no-fail-fast
