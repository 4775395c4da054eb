name: hardware

# By hand only: a self-hosted runner must not run the code of pull requests.
on:
  workflow_dispatch:
    inputs:
      vendor:
        description: The label of a self-hosted runner with that vendor's GPU
        type: choice
        options: [cuda, rocm, xpu]

permissions:
  contents: read

jobs:
  cell:
    runs-on: [self-hosted, linux, "${{ inputs.vendor }}"]
    timeout-minutes: 90
    env:
      VENDOR: ${{ inputs.vendor }}
    steps:
      - uses: actions/checkout@v5
      - run: make ci BACKEND="$VENDOR" CELL="hardware-$VENDOR"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: records-${{ inputs.vendor }}
          path: backends/${{ inputs.vendor }}/records/
