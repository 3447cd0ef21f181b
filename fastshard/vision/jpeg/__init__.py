"""Decodes a rectangle of a baseline JPEG to libjpeg-turbo's pixels, seeking past the rest of the file."""
