# Runs the tests where .ci/run does not: on Arm, and with the oldest and the newest Python and dependencies.
name: platforms

on:
  push:
    tags: ["v*"]
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        job: [arm, oldest, newest]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: ./dev ${{ matrix.job }}
