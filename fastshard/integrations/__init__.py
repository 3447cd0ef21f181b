"""Adapters for training libraries. Each public module imports its library, so import only the one you use."""
