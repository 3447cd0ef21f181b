"""transformers' `Trainer` on our loader, with the position in each checkpoint."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import has_length

from fastshard.datasets.pipeline import DataPipeline
from fastshard.integrations.accelerate import pads_whole_batches, unsplit
from fastshard.integrations.hooks import require_tested, why_untested
from fastshard.integrations.prepared import Prepared, PreparedLoader
from fastshard.loader.dataloader import DataLoader
from fastshard.loader.sharing import LOADERS, allow_split, base_of

__all__ = ["Trainer"]

STATE_FILE = "fastshard_loader.json"
Original = Callable[..., Any]


def ask_for_length(original: Original, dataset: Any) -> bool:
    """Trainer asks before it makes a loader, when an unshuffled dataset has not yet been told to split itself."""
    allow_split(base_of(dataset).dataset if isinstance(dataset, LOADERS) else dataset)
    return original(dataset)


def get_loader(original: Original, trainer: Any, dataset: Any, *args: Any, **kw: Any) -> Any:
    is_training = inspect.signature(original).bind(trainer, dataset, *args, **kw).arguments.get("is_training")
    token = pads_whole_batches.set(not is_training)  # the loss is a mean over the batch
    try:
        is_loader = isinstance(dataset, LOADERS)
        loader = trainer.accelerator.prepare(dataset) if is_loader else original(trainer, dataset, *args, **kw)
    finally:
        pads_whole_batches.reset(token)
    if isinstance(loader, PreparedLoader) and trainer.args.world_size > 1:
        require_tested("transformers")
    return loader


def evaluation_loop(original: Original, trainer: Any, dataloader: Any, *args: Any, **kw: Any) -> Any:
    """Trainer gathers a step's loss first, once for each row of a full batch, whatever the batch has."""
    if not isinstance(dataloader, PreparedLoader):
        return original(trainer, dataloader, *args, **kw)
    predict, gather, mean_is_next = trainer.prediction_step, trainer.gather_function, False

    def prediction_step(*args: Any, **kw: Any) -> Any:
        nonlocal mean_is_next
        outputs = predict(*args, **kw)
        mean_is_next = outputs[0] is not None and outputs[0].numel() == 1
        return outputs

    def gather_function(data: Any) -> Any:
        nonlocal mean_is_next
        is_mean, mean_is_next = mean_is_next, False
        return gather(data[:1].repeat(dataloader.step.rows) if is_mean and dataloader.step else data)

    own = {name: value for name, value in vars(trainer).items() if name in ("prediction_step", "gather_function")}
    trainer.prediction_step, trainer.gather_function = prediction_step, gather_function
    try:
        return original(trainer, dataloader, *args, **kw)
    finally:
        del trainer.prediction_step
        vars(trainer).update(own)


def note_training_loader(original: Original, trainer: Any, args: Any, dataloader: Any, *more: Any, **kw: Any) -> Any:
    # Without a saved position, any version of Trainer resumes by skipping batches.
    keeps_position = isinstance(dataloader, Prepared) and why_untested("transformers") is None
    trainer._fastshard_loader = dataloader if keeps_position else None
    return original(trainer, args, dataloader, *more, **kw)


def save_position(original: Original, trainer: Any, output_dir: str) -> None:
    original(trainer, output_dir)
    if (loader := getattr(trainer, "_fastshard_loader", None)) is not None and trainer.args.should_save:
        Path(output_dir, STATE_FILE).write_text(json.dumps(loader.state_dict()))


def load_position(original: Original, trainer: Any, checkpoint: str | None) -> None:
    original(trainer, checkpoint)
    loader = getattr(trainer, "_fastshard_loader", None)
    if checkpoint is None or loader is None or trainer.args.ignore_data_skip:
        return
    if not (path := Path(checkpoint, STATE_FILE)).exists():
        return
    state = json.loads(path.read_text())
    if has_length(loader):
        # Trainer ends the resumed epoch by its own count, whatever the loader has left.
        accumulation = trainer.args.gradient_accumulation_steps
        step = transformers.TrainerState.load_from_json(str(Path(checkpoint, "trainer_state.json"))).global_step
        expected = step % math.ceil(len(loader) / accumulation) * accumulation
        if expected != state["batches"]:
            raise ValueError(
                f"the checkpoint is at batch {state['batches']} of its epoch, but Trainer would go on from batch "
                f"{expected}: an epoch's length has changed, or a stage drops samples. Set ignore_data_skip=True to "
                "resume with the data from its epoch's start."
            )
    loader.load_state_dict(state)
    loader.counts_epochs = True


class Trainer(transformers.Trainer):
    """Like the stock one, but a fastshard `train_dataset` is taken as it is, even if it does not split itself.

    For another trainer, inherit from both:

        class Seq2Seq(Trainer, transformers.Seq2SeqTrainer): ...
    """

    def get_train_dataloader(self) -> Any:
        args, dataset = self.args, self.train_dataset
        if not isinstance(dataset, (DataPipeline, DataLoader)):
            return super().get_train_dataloader()
        require_tested("transformers")
        if not isinstance(dataset, LOADERS):
            dataset = DataLoader(
                dataset,
                batch_size=self._train_batch_size,
                collate_fn=self._get_collator_with_removed_columns(self.data_collator, description="Training"),
                num_workers=args.dataloader_num_workers,
                pin_memory=args.dataloader_pin_memory,
                drop_last=args.dataloader_drop_last,
                persistent_workers=args.dataloader_persistent_workers,
                multiprocessing_context=args.dataloader_multiprocessing_context,
                prefetch_factor=args.dataloader_prefetch_factor,
                in_order=args.dataloader_in_order,
            )
        return unsplit(self.accelerator, dataset)
