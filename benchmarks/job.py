"""The order that the harness gives to one trial's process."""

from dataclasses import dataclass

LOG = "log"  # the file in `scratch` that gets the trial's output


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
    seconds: float = 0  # a timing repeats its epochs until this much has passed
    every_epoch: bool = False  # an audit needs a reading of memory from each epoch, however short
    audit: bool = False  # inspect what is delivered and sample memory; the timings are then worthless
