"""Times each feature through each interface against webdataset. Run `python -m benchmarks.wide --help`."""
