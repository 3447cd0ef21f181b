"""The order that the harness gives to one trial's process."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    workload: str
    contender: str
    samples: int  # in one epoch
    epochs: int
    workers: int
    corpus: str = ""  # the folder to read
    url: str = ""  # where a server offers that folder
    scratch: str = ""  # an empty folder to write in
    audit: bool = False  # inspect what is delivered and sample memory; the timings are then worthless
