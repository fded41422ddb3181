name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  CARGO_INCREMENTAL: 0

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # The tests install Debian's packages, and need root for FUSE, namespaces, cgroups and a cluster.
    # An overlay cannot be built on the container's own, so the temporary folders are volumes.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init --cgroupns=host --volume /tmp --volume /var/tmp
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/cache@v5
        with:
          path: |
            ~/.cache/sandmount-dev
            /usr/local/cargo/registry
          key: test-${{ hashFiles('Cargo.lock', 'scripts/tools.py') }}
      - name: Prepare the container
        run: |
          git config --system --add safe.directory '*'
          rustup component add clippy rustfmt
          apt-get update && apt-get install --yes --no-install-recommends python3-venv
      - run: .ci/run
      - run: .ci/run installs
      - name: Run on every provider what a whole run tests only on native
        run: |
          for script in scripts/providers/*; do
            .ci/run "${script##*/}" git:: review:: interpreters:: --skip conformance:: --skip server::
          done

  advisories:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: |
          "$(python3 scripts/tools.py cargo-deny)/cargo-deny" --workspace --locked check advisories

  image:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: docker build --file deploy/Containerfile --tag sandmount . && docker run --rm sandmount --version

  executable:
    if: github.ref_type == 'tag'
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Build it, and check that the tag is its version
        run: |
          executable=$(scripts/static)
          test "$("$executable" --version)" = "sandmount ${GITHUB_REF_NAME#v}"
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.runner }}
          path: target/release/sandmount

  release:
    needs: [test, advisories, image, executable]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          path: built
      - run: scripts/release dist built/*/sandmount
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes dist/*
