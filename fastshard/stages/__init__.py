"""Stages: what is done to samples, a file for each family."""
