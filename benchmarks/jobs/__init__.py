"""Whole language, speech and caption jobs, beside the libraries that are made for them."""
