"""Decoders that take a window of a sound or a video, and decode only that."""
