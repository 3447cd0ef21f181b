"""The `fastshard` command, one module for each of its commands."""
