name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install torch's CPU build
        if: runner.os == 'Linux'
        run: |
          python -m venv .venv
          pipx run uv pip install --python .venv --torch-backend cpu torch==2.13.0
      - run: .ci/run
