"""Worker processes and the shared memory that their results travel in."""
