"""What an epoch will hold: the order of references, the stages compiled, and the number of steps."""
