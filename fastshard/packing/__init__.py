"""Turns folders, lists of files and existing shards into shuffled, balanced, indexed shards."""
