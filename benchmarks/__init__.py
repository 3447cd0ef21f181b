"""Times fastshard and its peers side by side. Run `python -m benchmarks --help`.

Only a trial imports torch: the harness would otherwise share its pages and lower its PSS.
"""
