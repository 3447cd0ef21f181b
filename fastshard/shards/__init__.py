"""From tar members to samples, and back."""
