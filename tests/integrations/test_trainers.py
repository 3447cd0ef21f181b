"""Lightning, accelerate and transformers, in one process and on two gloo ranks.

Their imports are slow, so this file also runs as a program that plays every scenario and records what was trained on.
"""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from shardlib import make_shards
from trainer_checks import CHECKS, JOBS, resume_after_the_kill, run_until_killed

import fastshard

pytestmark = pytest.mark.timeout(180)

SAMPLES, BATCH, EPOCHS = 24, 4, 3
LIGHTNING = ["sized", "unsized", "webloader", "map_style"]
TRAINER = ["sized", "unsized"]


def example(sample):
    number = int(sample["cls"])
    return {"number": number, "pooled": multiprocessing.current_process().name.startswith("fastshard-")}


def passing(samples):
    yield from samples


def dataset(shards, kind="sized", **options):
    samples = fastshard.WebDataset(shards, shardshuffle=True, seed=1, **options).shuffle(20).map(example)
    return samples.compose(passing) if kind == "unsized" else samples


def loader(shards, kind="sized", workers=1):
    if kind == "map_style":
        samples = fastshard.ShardDataset(shards).map(example)
        return fastshard.DataLoader(samples, BATCH, shuffle=True, num_workers=workers, seed=1)
    if kind == "webloader":
        return fastshard.WebLoader(dataset(shards), BATCH, num_workers=workers).map(dict)
    return fastshard.DataLoader(dataset(shards, kind), BATCH, num_workers=workers)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen, self.pooled = [], []

    def forward(self, number, pooled):
        self.seen.append(number.tolist())
        self.pooled += pooled.tolist()
        return {"loss": (self.weight * number).mean()}


def record(whole, resumed):
    return {"seen": whole.seen, "pooled": all(whole.pooled), "resumed": resumed}


def play_lightning(shards, folder, world, kind):
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    steps = SAMPLES // BATCH // world

    class Module(lightning.LightningModule):
        def __init__(self, saves):
            super().__init__()
            self.model, self.saves = Model(), saves

        def train_dataloader(self):
            return loader(shards, kind, workers=int(self.saves or kind in ("sized", "map_style")))

        def val_dataloader(self):
            return [torch.zeros(1)]

        def training_step(self, batch):
            return self.model(batch["number"], batch["pooled"])

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

        def save(self, name):
            if self.saves:
                self.trainer.save_checkpoint(folder / f"{name}-{self.global_step}")

        def on_train_batch_end(self, *_):
            self.save("batch")

        def on_validation_end(self):
            self.save("validation")

        def on_train_epoch_end(self):
            self.save("epoch")

    def fit(checkpoint=None, saves=False, finally_save=None, **limit):
        module = Module(saves)
        ranks = {"strategy": "ddp", "plugins": [TorchElasticEnvironment()]} if world > 1 else {}
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(accelerator="cpu", devices=world, num_sanity_val_steps=0, **ranks, **quiet, **limit)
        trainer.fit(module, ckpt_path=checkpoint and folder / checkpoint)
        if finally_save:
            trainer.save_checkpoint(folder / finally_save)
        return module.model

    whole, resumed = fit(saves=True, max_epochs=EPOCHS), []
    for name, step in [("batch", steps + 2), ("batch", steps), ("validation", steps), ("epoch", steps)]:
        for limit in [{"max_epochs": EPOCHS}, {"max_steps": EPOCHS * steps}]:
            resumed.append((f"{name} {step} {limit}", step, fit(f"{name}-{step}", **limit).seen))
    fit(max_steps=steps + 2, finally_save="stopped")
    resumed.append(("stopped by max_steps", steps + 2, fit("stopped", max_steps=EPOCHS * steps).seen))
    resumed.append(("reloaded", 0, fit(max_epochs=EPOCHS, reload_dataloaders_every_n_epochs=1).seen))
    return record(whole, resumed)


def play_accelerate(shards, folder, world, kind):
    from accelerate import Accelerator

    from fastshard.integrations.accelerate import prepare, skip_first_batches

    steps = SAMPLES // BATCH // world

    def train(start=0, skips=False):
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=4), Model()
        wrapped, batches = accelerator.prepare(model), loader(shards, kind)
        batches = prepare(accelerator, batches) if kind == "sized" else accelerator.prepare(batches)
        if skips:
            skip_first_batches(batches, start)
        elif start:
            accelerator.load_state(folder / str(start))
        for _ in range(start // steps, EPOCHS):
            for batch in batches:
                with accelerator.accumulate(wrapped):
                    accelerator.backward(wrapped(batch["number"], batch["pooled"])["loss"])
                if not start:
                    accelerator.save_state(folder / str(len(model.seen)))
            assert accelerator.sync_gradients, "an epoch's last batch must step"
        accelerator.wait_for_everyone()
        return model

    whole = train()
    resumed = [(f"state {step}", step, train(step).seen) for step in (steps, steps + 2)]
    return record(whole, [*resumed, ("skip", 2, train(2, skips=True).seen)])


def arguments(folder, **options):
    from transformers import TrainingArguments

    quiet = {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    return TrainingArguments(str(folder), use_cpu=True, per_device_train_batch_size=BATCH, **quiet, **options)


def play_transformers(shards, folder, world, kind):
    from fastshard.integrations.transformers import Trainer

    steps = SAMPLES // BATCH // world

    def train(step=None):
        args = arguments(folder, max_steps=EPOCHS * steps, save_steps=100 if step else 1, dataloader_num_workers=1)
        trainer = Trainer(model := Model(), args, train_dataset=dataset(shards, kind))
        trainer.train(step and str(folder / f"checkpoint-{step}"))
        trainer.accelerator.wait_for_everyone()
        return model

    return record(train(), [(str(step), step, train(step).seen) for step in (steps, steps + 2)])


def play_stock_trainer(shards, folder, world, kind):
    import transformers

    samples = dataset(shards, split=False) if kind == "unsplit" else dataset(shards)
    args = arguments(folder, num_train_epochs=1, save_strategy="no", dataloader_num_workers=1)
    transformers.Trainer(model := Model(), args, train_dataset=samples).train()
    return record(model, [])


ADAPTED = {"accelerate": ["sized", "unsized", "webloader"], "transformers": TRAINER, "lightning": LIGHTNING}
SCENARIOS = {"stock_trainer": ["sized", "unsplit"], **ADAPTED}


def join_group(folder, name, rank):
    place = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("gloo", f"file://{folder}/{name}.store", rank=rank, world_size=2)


def odd_shards(folder):
    return sorted(map(str, folder.glob("odd/*.tar")))


def die(folder, name, rank):
    join_group(folder, name, rank)
    run_until_killed(JOBS[name], odd_shards(folder), folder / name)


def play(folder, rank, world, wanted):
    if world > 1:
        join_group(folder, "play", rank)
    shards, results = sorted(map(str, folder.glob("*.tar"))), {}
    plays = {name: (check, odd_shards(folder), folder / f"{name}-{world}", world) for name, check in CHECKS.items()}
    for name, job in JOBS.items() if world > 1 else ():
        plays[f"killed {name}"] = resume_after_the_kill, job, odd_shards(folder), folder / name
    for library, kinds in SCENARIOS.items():
        for kind in kinds:
            own = folder / f"{library}-{kind}-{world}"
            plays[f"{library} {kind}"] = globals()[f"play_{library}"], shards, own, world, kind
    for name, (function, *args) in plays.items():
        try:
            results[name] = (function(*args) if re.search(wanted, name) else None) or {}
        except (Exception, pytest.fail.Exception):
            results[name] = {"error": traceback.format_exc()}
            print(f"{name}, rank {rank} of {world}:", results[name]["error"], file=sys.stderr, flush=True)
    (folder / f"{world}-{rank}.json").write_text(json.dumps(results))


def side_by_side(target, calls):
    fork = multiprocessing.get_context("fork")  # all share the imports
    processes = [fork.Process(target=target, args=args) for args in calls]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def main(folder, wanted=""):
    """`wanted` is a pattern for the scenarios to play."""
    import lightning  # noqa: F401
    import torch.distributed.checkpoint  # noqa: F401
    from accelerate import skip_first_batches  # noqa: F401

    import fastshard.integrations.transformers  # noqa: F401

    (folder / "odd").mkdir()
    make_shards(folder, [10, 3, 7, 4])
    make_shards(folder / "odd", [43, 43, 43])
    side_by_side(die, [(folder, name, rank) for name in JOBS if re.search(wanted, f"killed {name}") for rank in (0, 1)])
    side_by_side(play, [(folder, *place, wanted) for place in [(0, 1), (0, 2), (1, 2)]])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    if sys.version_info < (3, 11):
        pytest.skip("accelerate and transformers need Python 3.11")
    folder = tmp_path_factory.mktemp("trainers")
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    # coreutils' timeout ends the ranks too.
    command = ["timeout", "-s", "KILL", "170", sys.executable, __file__, str(folder)]
    run = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert len(list(folder.glob("?-?.json"))) == 3, run.stderr[-5000:]
    return lambda name, world: [json.loads((folder / f"{world}-{n}.json").read_text())[name] for n in range(world)]


def assert_each_sample_once(ranks, epochs):
    for rank in ranks:
        assert "error" not in rank, rank["error"]
    steps = SAMPLES // BATCH // len(ranks)
    assert [len(rank["seen"]) for rank in ranks] == [epochs * steps] * len(ranks)
    orders = [
        tuple(number for rank in ranks for batch in rank["seen"][start : start + steps] for number in batch)
        for start in range(0, epochs * steps, steps)
    ]
    assert [sorted(order) for order in orders] == [list(range(SAMPLES))] * epochs
    assert len(set(orders)) == epochs


worlds = pytest.mark.parametrize("world", [1, 2])
adapted = pytest.mark.parametrize("name", [f"{library} {kind}" for library in ADAPTED for kind in ADAPTED[library]])


@worlds
@adapted
def test_our_workers_deliver_each_sample_once_an_epoch(results, name, world):
    assert_each_sample_once(results(name, world), EPOCHS)
    assert all(rank["pooled"] for rank in results(name, world))


@worlds
@adapted
def test_a_resumed_run_trains_on_what_the_unbroken_one_did(results, name, world):
    ranks = results(name, world)
    for index, (cut, step, _) in enumerate(ranks[0]["resumed"]):
        joined = [{"seen": rank["seen"][:step] + rank["resumed"][index][2]} for rank in ranks]
        assert_each_sample_once(joined, EPOCHS)
        # Under max_steps, Lightning counts the saved epoch twice, and passes that count to its DistributedSampler.
        if (name, world) != ("lightning map_style", 2) or "max_steps" not in cut:
            assert [rank["seen"] for rank in joined] == [rank["seen"] for rank in ranks], cut


@worlds
@pytest.mark.parametrize("kind", SCENARIOS["stock_trainer"])
def test_the_stock_trainer_trains_on_each_sample_once(results, kind, world):
    assert_each_sample_once(results(f"stock_trainer {kind}", world), 1)
    assert kind == "unsplit" or all(rank["pooled"] for rank in results(f"stock_trainer {kind}", world))


@worlds
@pytest.mark.parametrize("name", CHECKS)
def test_that(results, name, world):
    for rank in results(name, world):
        assert "error" not in rank, rank["error"]


@pytest.mark.parametrize("name", JOBS)
def test_a_killed_job_goes_on_from_its_checkpoint(results, name):
    for rank in results(f"killed {name}", 2):
        assert "error" not in rank, rank["error"]


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
