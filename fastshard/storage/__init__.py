"""From URLs to bytes."""
