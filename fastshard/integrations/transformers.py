"""transformers' `Trainer` on fastshard's loader."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import has_length

from fastshard.datasets.pipeline import DataPipeline
from fastshard.integrations.accelerate import PreparedLoader
from fastshard.loader.dataloader import DataLoader
from fastshard.loader.webloader import WebLoader

__all__ = ["Trainer"]

STATE_FILE = "fastshard_loader.json"


class Trainer(transformers.Trainer):
    """Loads a fastshard `train_dataset` with fastshard's workers, and keeps its position in each checkpoint.

    Other datasets, and evaluation, are left to the base class. For another trainer, inherit from both:

        class Seq2Seq(Trainer, transformers.Seq2SeqTrainer): ...
    """

    _fastshard_loader: PreparedLoader | None = None

    def get_train_dataloader(self) -> Any:
        args, dataset = self.args, self.train_dataset
        self._fastshard_loader = None
        if not isinstance(dataset, (DataPipeline, DataLoader)):
            return super().get_train_dataloader()
        if not isinstance(dataset, (DataLoader, WebLoader)):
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
        self._fastshard_loader = PreparedLoader(self.accelerator, dataset)
        return self._fastshard_loader

    def get_resumed_dataloader(self, dataloader: Any, *args: Any, **kw: Any) -> Any:
        if dataloader is self._fastshard_loader:
            return dataloader  # its state has been loaded
        return super().get_resumed_dataloader(dataloader, *args, **kw)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self._fastshard_loader is not None and self.args.should_save:
            Path(output_dir, STATE_FILE).write_text(json.dumps(self._fastshard_loader.state_dict()))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        loader = self._fastshard_loader
        if checkpoint is None or loader is None or self.args.ignore_data_skip:
            return
        remedy = "Set ignore_data_skip=True to resume with the data from its start."
        path = Path(checkpoint, STATE_FILE)
        if not path.exists():
            raise FileNotFoundError(f"{path} is missing, so the position in the data is not known. {remedy}")
        state = json.loads(path.read_text())
        if has_length(loader):
            # The base class ends the resumed epoch by its own count, whatever the loader has left.
            accumulation = self.args.gradient_accumulation_steps
            expected = self.state.global_step % math.ceil(len(loader) / accumulation) * accumulation
            if expected != state["batches"]:
                raise ValueError(
                    f"the checkpoint is at batch {state['batches']} of its epoch, but Trainer would go on from batch "
                    f"{expected}: an epoch's length has changed, or a stage drops samples. {remedy}"
                )
        loader.load_state_dict(state)
