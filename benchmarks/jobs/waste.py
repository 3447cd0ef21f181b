"""What blocks leave over, bins leave empty and budgets pad, in one whole epoch."""

import fastshard
from benchmarks.jobs.corpora import Corpora
from benchmarks.jobs.job import BLOCK, RATE, SECONDS, Job, amounts
from benchmarks.jobs.programs.fastshard import shuffled

CAPACITIES = 2048, 8192


def measure(corpora: Corpora, workers: int) -> dict[str, float]:
    def epoch(dataset: fastshard.DataPipeline) -> fastshard.DataLoader:
        return fastshard.DataLoader(dataset, None, num_workers=workers)

    def documents() -> fastshard.DataPipeline:
        return (
            shuffled(Job("tokens", str(corpora.tokens()), workers, 0), "manual").decode().map(lambda each: each["npy"])
        )

    kept = sum(len(block) for block in epoch(documents().blocks(BLOCK)))
    figures = {f"% of tokens left over by blocks of {BLOCK}": 100 * (1 - kept / sum(map(len, documents())))}
    for capacity in CAPACITIES:
        cut = documents().map(lambda tokens, capacity=capacity: tokens[:capacity].astype("int32"))
        fills = [sum(map(len, bin)) / capacity for bin in epoch(cut.binned(capacity, len))]
        figures[f"% full, bins of {capacity}"] = 100 * sum(fills) / len(fills)
    clips = shuffled(Job("speech", str(corpora.speech(RATE)), workers, 0), "speech").decode(fastshard.AudioClip(RATE))
    batches = epoch(clips.to_tuple("flac").budgeted(SECONDS, lambda sample: len(sample[0]) / RATE))
    useful, padded = zip(*(amounts("speech", batch) for batch in batches))
    figures[f"% padding in batches of {SECONDS} s"] = 100 * (1 - sum(useful) / sum(padded))
    figures["% of that budget used"] = 100 * sum(padded) / len(padded) / SECONDS
    return figures
