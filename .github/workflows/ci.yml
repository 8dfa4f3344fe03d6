name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    # Debian, because Ubuntu ships Chromium only as a snap.
    container: python:3.14-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run
