"""transformers' `Trainer` on our loader, with the position in each checkpoint."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import has_length

from fastshard.datasets.pipeline import DataPipeline
from fastshard.integrations.accelerate import unsplit
from fastshard.integrations.hooks import require_tested, why_untested
from fastshard.integrations.prepared import Prepared, PreparedLoader
from fastshard.loader.dataloader import DataLoader
from fastshard.loader.sharing import LOADERS

__all__ = ["Trainer"]

STATE_FILE = "fastshard_loader.json"
Original = Callable[..., Any]


def get_loader(original: Original, trainer: Any, dataset: Any, *args: Any, **kw: Any) -> Any:
    if isinstance(dataset, LOADERS):
        loader = trainer.accelerator.prepare(dataset)
    else:
        loader = original(trainer, dataset, *args, **kw)
    if isinstance(loader, PreparedLoader):
        if trainer.args.world_size > 1:
            require_tested("transformers")
        loader.repeats_loss = True
    return loader


def note_training_loader(original: Original, trainer: Any, args: Any, dataloader: Any, *more: Any, **kw: Any) -> Any:
    # Without a saved position, any version of Trainer resumes by skipping batches.
    keeps_position = isinstance(dataloader, Prepared) and why_untested("transformers") is None
    trainer._fastshard_loader = dataloader if keeps_position else None
    return original(trainer, args, dataloader, *more, **kw)


def save_position(original: Original, trainer: Any, output_dir: str) -> None:
    original(trainer, output_dir)
    if (loader := getattr(trainer, "_fastshard_loader", None)) is not None and trainer.args.should_save:
        state = {**loader.state_dict(), "dataset_states": None}  # which need not be JSON; such a dataset replays
        Path(output_dir, STATE_FILE).write_text(json.dumps(state))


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
