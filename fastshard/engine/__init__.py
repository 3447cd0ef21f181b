"""Runs a plan: as tasks in this process or in the pool, or as one chain of generators."""
