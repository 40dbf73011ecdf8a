name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  suite:
    runs-on: macos-15
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - name: Add the address that stands for another host
        run: sudo ifconfig lo0 alias 127.0.0.2
      - run: cargo clippy --locked --all-targets -- -D warnings
      - run: cargo run --locked -- doctor
      - run: cargo test --locked --test e2e
