name: CI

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
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # pip takes torch's CUDA build, which needs several GB. It runs on the CPU when there is no GPU.
      - name: Free disk space
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # Without nvcc, the CUDA library is not built and the tests of its compiled code are skipped.
      - name: Install nvcc
        run: |
          pip install --target "$RUNNER_TEMP/cuda" "cuda-toolkit[nvcc,cccl]==13.0.*"
          ln -s lib "$RUNNER_TEMP/cuda/nvidia/cu13/lib64"  # where nvcc looks for the runtime
          echo "$RUNNER_TEMP/cuda/nvidia/cu13/bin" >> "$GITHUB_PATH"
      - run: .ci/run
