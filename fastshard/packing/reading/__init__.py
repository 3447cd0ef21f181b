"""Reads a source of any kind into samples, or says in which ways it could be read."""
