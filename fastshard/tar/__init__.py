"""Tar headers: parsing and writing."""
