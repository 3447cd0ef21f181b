"""Where this process stands among the ranks, and what the ranks tell each other."""
