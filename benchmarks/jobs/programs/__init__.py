"""One module for each contender, with a function for each job that it can do."""
