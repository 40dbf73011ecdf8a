name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

env:
  GH_REPO: ${{ github.repository }}

jobs:
  draft:
    runs-on: ubuntu-24.04
    steps:
      - run: gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --draft --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}

  # Each platform adds its own archive, so a failure on one holds back no other.
  publish:
    needs: draft
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: .ci/release-archive "$GITHUB_REF_NAME"
      - run: gh release upload "$GITHUB_REF_NAME" --clobber target/dist/*.tar.gz target/dist/*.sha256
        env:
          GH_TOKEN: ${{ github.token }}
