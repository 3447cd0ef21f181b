"""Datasets and their stages."""
