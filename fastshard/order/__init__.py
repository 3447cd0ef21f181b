"""The order of an epoch, as integers: no I/O happens here."""
