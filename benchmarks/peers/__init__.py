"""Each peer's best configuration that we know, in its own API.

A module has a function for each program that it runs, under that program's name. As in `benchmarks.programs`, what
lies behind `@cache` or `converted` is outside the clock.
"""
