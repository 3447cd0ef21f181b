"""Checks that `test_trainers.py` runs on each rank. `shards` hold 129 samples, which two ranks cannot share evenly."""

import itertools
import json
import os
import pickle
import signal

import pytest
import torch
import torch.distributed as dist
from shardlib import make_shards
from torch.utils.data import DistributedSampler, IterableDataset

import fastshard

ALL = list(range(129))
QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)


def number_of(sample):
    return int(sample["cls"])


def numbers(shards, **options):
    return fastshard.WebDataset(shards, **options).map(number_of)


def shuffled(shards, **options):
    return fastshard.WebDataset(shards, shardshuffle=True, **options).shuffle(20).map(number_of)


def as_inputs(number):
    return {"x": torch.tensor([float(number)]), "labels": number}


def everywhere(value):
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def lists(batches):
    return [batch.tolist() for batch in batches]


def accelerator(**options):
    from accelerate import Accelerator, DataLoaderConfiguration

    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))


class Counting(IterableDataset):
    def __iter__(self):
        return iter(ALL)

    def __len__(self):
        return len(ALL)


class Wrapper(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner


def regrouped(loader):
    return loader.map(torch.Tensor.tolist).unlisted().batched(10, torch.tensor)


def evaluations(shards):
    """Loaders, each with the numbers that it must give."""
    by_shard = numbers(shards, nodesplitter=fastshard.split_by_node)
    yield fastshard.DataLoader(numbers(shards), 16, num_workers=2), ALL
    yield fastshard.DataLoader(numbers(shards, split=True), 1), ALL
    yield fastshard.DataLoader(shuffled(shards), 1), ALL
    yield fastshard.DataLoader(by_shard, 16), ALL
    yield fastshard.DataLoader(Wrapper(numbers(shards)), 16, num_workers=2), ALL
    yield fastshard.DataLoader(Wrapper(shuffled(shards)), 16), ALL
    yield fastshard.WebLoader(numbers(shards), None).batched(16, torch.tensor), ALL
    for count in (0, 1, 70):
        yield fastshard.DataLoader(numbers(shards).select(count.__gt__), 16), ALL[:count]
    yield fastshard.DataLoader(shuffled(shards).select((70).__gt__), 4), ALL[:70]


def check_a_plain_loop_tells_real_rows_from_padding(shards, folder, world):
    sampler = DistributedSampler(ALL, world, int(os.environ.get("RANK", 0)))
    sampled = fastshard.WebLoader(ALL, 16, sampler=sampler)
    others = [fastshard.DataLoader(ALL, 16, sampler=sampler), sampled.map(torch.clone), regrouped(sampled)]
    twice = fastshard.DataLoader(ALL, 16, sampler=sampler, collate_fn=lambda b: torch.tensor(b).repeat_interleave(2))
    for loader, expected in [*evaluations(shards), *zip(others, itertools.repeat(ALL)), (twice, sorted(ALL * 2))]:
        steps = [everywhere(batch[:real].tolist()) for batch, real in fastshard.padded(loader)]
        assert sorted(number for step in steps for part in step for number in part) == expected


def check_gather_for_metrics_gives_each_sample_once(shards, folder, world):
    others = [
        fastshard.DataLoader(data, 16) for data in (ALL, Counting(), fastshard.ShardDataset(shards).map(number_of))
    ]
    others += [torch.utils.data.DataLoader(numbers(shards), 16), fastshard.WebLoader(ALL, 16).map(torch.clone)]
    others += [fastshard.DataLoader(ALL, batch_sampler=[ALL[:100], ALL[100:101], ALL[101:]])]
    others += [regrouped(fastshard.WebLoader(ALL, 16))]
    for loader, expected in [*evaluations(shards), *zip(others, itertools.repeat(ALL))]:
        tensors, objects, prepared = [], [], (ours := accelerator()).prepare(loader)
        for batch in prepared:
            tensors += ours.gather_for_metrics({"numbers": batch})["numbers"].tolist()
            objects += ours.gather_for_metrics(batch.tolist())
            assert ours.gather(batch >= 0).dtype is torch.bool
        assert sorted(tensors) == sorted(objects) == expected, loader.dataset
    whole = torch.cat(list(ours.prepare(fastshard.DataLoader(numbers(shards), 16))))
    assert sorted(ours.gather_for_metrics(whole).tolist()) == ALL


def check_a_validation_set_leaves_its_sibling_equal_steps(shards, folder, world):
    ours, samples = accelerator(), fastshard.WebDataset(shards)
    training = ours.prepare(fastshard.DataLoader(samples.shuffle(20).map(number_of), 1))
    ours.prepare(fastshard.DataLoader(samples.map(number_of), 16))
    assert len(lists(training)) == -(-129 // world)


def check_a_prepared_loader_has_what_accelerates_have(shards, folder, world):
    class Told(Wrapper):
        def set_epoch(self, epoch):
            epochs.append(epoch)

    epochs, ours = [], accelerator(dispatch_batches=False)
    loader = ours.prepare(fastshard.DataLoader(Told(numbers(shards)), 16))
    assert lists(loader) == lists(loader) and epochs == [0, 1]
    loader = ours.prepare(fastshard.DataLoader(Counting(), 16))
    assert loader.total_dataset_length == len(loader.dataset)
    assert lists(pickle.loads(pickle.dumps(loader))) == lists(loader)
    ours.save_state(folder)


def check_looks_and_short_evaluations_leave_no_trace_in_a_state(shards, folder, world):
    def start():
        ours = accelerator()
        training = fastshard.WebLoader(ALL, 8, shuffle=True).map(torch.clone)
        return ours, *ours.prepare(training, fastshard.DataLoader(ALL, 4))

    (ours, training, evaluation), weight = start(), torch.ones((), requires_grad=True)
    for _ in itertools.islice(training, 2):
        ours.backward(weight * 1)
    lists(itertools.islice(evaluation, 5))
    ours.save_state(folder)
    ours.wait_for_everyone()
    ours, training, evaluation = start()
    ours.load_state(folder)
    first, rest = next(iter(training)).tolist(), lists(training)
    assert (rest[0], len(rest), len(lists(evaluation))) == (first, len(training) - 2, len(evaluation))


def check_prepare_splits_as_accelerate_does(shards, folder, world):
    def epochs(kind, data, shuffle, drop_last, options):
        torch.manual_seed(int(os.environ.get("RANK", 0)) * (not options.get("use_seedable_sampler")))
        loader = accelerator(**options).prepare(kind(data, 16, shuffle, drop_last=drop_last))
        return len(loader), lists(loader), lists(loader)

    settings = [{}, {"even_batches": False}, {"split_batches": True}, {"use_seedable_sampler": True}]
    cases = list(itertools.product([ALL], [False, True], [False, True], settings))
    for case in [*cases, (Counting(), False, False, {}), (Counting(), False, False, {"dispatch_batches": False})]:
        assert epochs(fastshard.DataLoader, *case) == epochs(torch.utils.data.DataLoader, *case), case[1:]


def check_prepared_loaders_resume_and_skip(shards, folder, world):
    from accelerate import skip_first_batches

    for index, (data, shuffle) in enumerate([(ALL, True), (Counting(), False), (None, False)]):

        def start(data=data, shuffle=shuffle):
            dataset = numbers(shards, nodesplitter=fastshard.split_by_node) if data is None else data
            return (ours := accelerator()), ours.prepare(fastshard.DataLoader(dataset, 8, shuffle))

        (ours, loader), seen = start(), []
        lists(loader)
        for batch in loader:
            seen.append(batch.tolist())
            if len(seen) in (3, 7):
                ours.save_state(folder / f"{index}-{len(seen)}")
        ours.wait_for_everyone()
        for step, skips in [(3, False), (3, True), (7, False)]:
            ours, loader = start()
            ours.load_state(folder / f"{index}-{step}")
            rest = lists(skip_first_batches(loader, step) if skips else loader)
            assert len(rest) == len(seen) - step
            assert rest[:2] == seen[step : step + 2] or (data is None and step == 7), (index, step)
    (ours := accelerator()).prepare(fastshard.DataLoader(Counting(), 4))
    with pytest.raises(ValueError, match=r"batch_size was \[8\]"):
        ours.load_state(folder / "1-3")
    whole = lists(fastshard.DataLoader(shuffled(shards, seed=1), 8))
    for kind in (fastshard.DataLoader, fastshard.WebLoader):
        assert lists(skip_first_batches(kind(shuffled(shards, seed=1), 8), 2)) == whole[2:]


def check_prepare_places_batches(shards, folder, world):
    from accelerate.data_loader import prepare_data_loader

    for kind in (fastshard.DataLoader, fastshard.WebLoader):
        loader = prepare_data_loader(kind(shuffled(shards), 16), torch.device("meta"), put_on_device=True)
        assert {batch.device.type for batch in loader} == {"meta"}


class Echo(torch.nn.Linear):
    def __init__(self, step=None):
        super().__init__(1, 1)
        self.step = step

    def forward(self, x, labels=None):
        if self.step:
            self.step(labels)
        return {"loss": (x + 0 * super().forward(x)).mean(), "logits": x}


def trainer_arguments(folder, **options):
    from transformers import TrainingArguments

    quiet = {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    sizes = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 16}
    return TrainingArguments(str(folder), use_cpu=True, **quiet, **sizes, **options)


def check_the_stock_trainer_evaluates_each_sample_once(shards, folder, world):
    from transformers import Trainer

    trainer = Trainer(Echo(), trainer_arguments(folder, dataloader_num_workers=1))
    for data, expected in [(numbers(shards), ALL), (numbers(shards).select((70).__gt__), ALL[:70])]:
        output = trainer.predict(data.map(as_inputs))
        assert sorted(output.label_ids.tolist()) == sorted(output.predictions[:, 0].tolist()) == expected
        assert trainer.evaluate(data.map(as_inputs))["eval_loss"] == pytest.approx(sum(expected) / len(expected))
    for loader in (fastshard.DataLoader(data, 50) for data in (numbers(shards).map(as_inputs), [*map(as_inputs, ALL)])):
        assert trainer.evaluate(loader)["eval_loss"] == pytest.approx(64)
    flat = Trainer(Echo(), trainer.args, preprocess_logits_for_metrics=lambda logits, _: logits.repeat(1, 3).flatten())
    assert sorted(flat.predict(numbers(shards).map(as_inputs)).predictions.tolist()) == sorted(ALL * 3)


def check_the_stock_trainer_trains_on_an_unshuffled_dataset(shards, folder, world):
    from transformers import Trainer

    seen, arguments = [], trainer_arguments(folder, num_train_epochs=1, save_strategy="no")
    Trainer(Echo(seen.append), arguments, train_dataset=numbers(shards).map(as_inputs)).train()
    assert sorted(itertools.chain(*everywhere(torch.cat(seen).tolist()))) == ALL


def lightning_trainer(world, **options):
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    ranks = {"strategy": "ddp", "plugins": [TorchElasticEnvironment()]} if world > 1 else {}
    return lightning.Trainer(accelerator="cpu", devices=world, **{**ranks, **QUIET, **options})


def lightning_module(step=None):
    import lightning
    from torchmetrics import CatMetric, MetricCollection, SumMetric

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []
            self.count, self.rows = MetricCollection({"all": SumMetric()}), CatMetric()

        def training_step(self, batch):
            step(batch)
            return self.weight * 0

        def validation_step(self, batch):
            self.seen += batch.tolist()
            self.log("mean", batch.double().mean(), sync_dist=True)
            self.count.update(len(batch))
            self.rows.update(batch)

        def on_validation_epoch_end(self):
            self.counted = int(self.count.compute()["all"]), self.rows.compute().numel()

        def predict_step(self, batch):
            return batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    return Module()


def check_lightning_evaluates_each_sample_once(shards, folder, world):
    for data, size in [(numbers(shards), 16), (shuffled(shards), 1), (ALL, 16)]:
        module, loader = lightning_module(), fastshard.DataLoader(data, size, num_workers=size // 16)
        (metrics,) = lightning_trainer(world).validate(module, loader, verbose=False)
        assert sorted(itertools.chain(*everywhere(module.seen))) == ALL
        assert metrics["mean"] == pytest.approx(64)
        predictions = torch.cat(lightning_trainer(world).predict(module, loader)).tolist()
        assert sorted(itertools.chain(*everywhere(predictions))) == ALL
    (own := folder / str(os.getpid())).mkdir(parents=True)
    one = numbers(make_shards(own, [1]))
    for loader, mean, count in [
        (fastshard.WebLoader(ALL, 16), 64, 129),
        (fastshard.DataLoader([7], 16), 7, 1),
        (fastshard.DataLoader(numbers(shards).select((10).__gt__), 4), 4.5, 10),
    ]:
        (metrics,) = lightning_trainer(world).validate(module := lightning_module(), loader, verbose=False)
        assert metrics["mean"] == pytest.approx(mean) and len(module.seen) <= -(-129 // world)
        assert module.counted == (count, count)
    predictions = lightning_trainer(world).predict(module, fastshard.DataLoader(one, 16)) or []
    assert sum(everywhere(sum(map(len, predictions)))) == 1


def check_lightning_evaluates_in_step_where_the_model_is_sharded(shards, folder, world):
    from lightning.pytorch.strategies import DDPStrategy

    class FSDPStrategy(DDPStrategy):
        """The real one needs a GPU."""

        def validation_step(self, *args):
            dist.all_reduce(torch.ones(1))
            return super().validation_step(*args)

    for data, size, kept in [(range(7), 1, 7), (numbers(shards).select((80).__gt__), 4, 80)] if world > 1 else ():
        trainer, module = lightning_trainer(world, strategy=FSDPStrategy()), lightning_module()
        (metrics,) = trainer.validate(module, fastshard.DataLoader(data, size), verbose=False)
        assert metrics["mean"] == pytest.approx((kept - 1) / 2) and module.counted == (kept, kept)


def assert_alike_and_whole(batches):
    ranks = everywhere(batches)
    assert ranks == [batches] * len(ranks)
    assert sorted(int(number) for batch in batches for number in batch) == ALL


def jittered(sample):
    return number_of(sample) + torch.rand((), dtype=torch.float64) / 2


def check_model_parallel_ranks_get_the_same_batches(shards, folder, world):
    from accelerate import ParallelismConfig
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import TorchElasticEnvironment
    from lightning.fabric.strategies import DDPStrategy as FabricStrategy
    from lightning.pytorch.strategies import DDPStrategy
    from torch.distributed.device_mesh import init_device_mesh

    if world == 1:
        return
    torch.manual_seed(dist.get_rank())
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    for group in (mesh, mesh["dp"], mesh["dp"].get_group()):
        assert_alike_and_whole(lists(fastshard.DataLoader(shuffled(shards, group=group), 16)))
    assert sum(map(len, fastshard.DataLoader(shuffled(shards, group=dist.group.WORLD), 16))) in (64, 65)
    with pytest.raises(ValueError, match="cannot tell which"):
        shuffled(shards, group=init_device_mesh("cpu", (1, 2), mesh_dim_names=("rows", "columns")))
    with pytest.raises(ValueError, match="cannot tell which"):
        shuffled(shards, group=init_device_mesh("cpu", (2,), mesh_dim_names=("dp_shard_cp",)))

    ours = accelerator()
    try:
        fastshard.set_data_parallel(mesh)
        by_shard = numbers(shards, nodesplitter=fastshard.split_by_node)
        assert_alike_and_whole(lists(fastshard.DataLoader(by_shard, 16, num_workers=1)))
        fastshard.set_data_parallel(None)

        # accelerate refuses tensor parallelism on CPUs, but builds its mesh.
        ours.state.device_mesh = ParallelismConfig(tp_size=2).get_device_mesh("cpu")
        stream = fastshard.WebDataset(shards, shardshuffle=True).shuffle(20).map(jittered)
        for data, shuffle in [(stream, False), (fastshard.ShardDataset(shards).map(jittered), True)]:
            loader = ours.prepare(fastshard.DataLoader(data, 16, shuffle, num_workers=1))
            assert_alike_and_whole(lists(loader))
            assert sorted(int(number) for batch in loader for number in ours.gather_for_metrics(batch)) == ALL
        fastshard.set_data_parallel(None)

        class OneReplica(DDPStrategy):
            distributed_sampler_kwargs = {"num_replicas": 1, "rank": 0}  # noqa: RUF012

        seen = []
        trainer = lightning_trainer(world, strategy=OneReplica(), max_epochs=1)
        trainer.fit(lightning_module(seen.append), fastshard.DataLoader(shuffled(shards), 16))
        assert_alike_and_whole(lists(seen))
        fastshard.set_data_parallel(None)

        class OneFabricReplica(FabricStrategy):
            distributed_sampler_kwargs = OneReplica.distributed_sampler_kwargs

        strategy = OneFabricReplica(cluster_environment=TorchElasticEnvironment())
        fabric = Fabric(accelerator="cpu", strategy=strategy, devices=2)
        fabric.launch()
        assert_alike_and_whole(lists(fabric.setup_dataloaders(fastshard.DataLoader(shuffled(shards), 16))))
    finally:
        ours.state.device_mesh = None
        fastshard.set_data_parallel(None)


def check_an_untested_version_is_refused(shards, folder, world):
    import accelerate
    import lightning

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accelerate, "__version__", "2.0.0")
        patch.setattr(lightning, "__version__", "2.1.0")
        with pytest.raises(RuntimeError, match=r"this is accelerate 2\.0\.0"):
            accelerator().prepare(fastshard.DataLoader(ALL))
        with pytest.raises(RuntimeError, match=r"Install 'lightning==2\.6\.\*'"):
            lightning_trainer(world).validate(lightning_module(), fastshard.DataLoader(ALL))
        assert len(accelerator().prepare(torch.utils.data.DataLoader(ALL, 129))) == 1


def check_torchdatas_loader_resumes_later_epochs(shards, folder, world):
    from torchdata.stateful_dataloader import StatefulDataLoader

    for options in [{}, {"num_workers": 1, "persistent_workers": True}]:
        loader = StatefulDataLoader(Wrapper(shuffled(shards)), 8, **options)
        lists(loader)
        between = loader.state_dict()
        start = lists(itertools.islice(batches := iter(loader), 3))
        inside, rest, later = loader.state_dict(), lists(batches), lists(loader)
        for state, expected in [(between, start + rest), (inside, rest)]:
            again = StatefulDataLoader(Wrapper(shuffled(shards)), 8, **options)
            again.load_state_dict(state)
            assert [lists(again), lists(again)] == [expected, later]
        (again := StatefulDataLoader(Wrapper(dataset := shuffled(shards)), 8, **options)).load_state_dict(between)
        dataset.set_epoch(1)
        assert lists(again) == start + rest


class OwnPlace(IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < 9:
            self.at += 1
            yield self.at + 100 * self.rank

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def check_a_distributed_checkpoint_gives_no_rank_anothers_place(shards, folder, world):
    import torch.distributed.checkpoint as dcp

    loader, again = (fastshard.DataLoader(OwnPlace(), 2) for _ in range(2))
    loader.dataset.rank = again.dataset.rank = int(os.environ.get("RANK", 0))
    next(batches := iter(loader))
    dcp.save({"loader": loader}, checkpoint_id=folder)
    dcp.load({"loader": again}, checkpoint_id=folder)
    assert lists(again) == lists(batches)


# Jobs of two epochs of 9 steps on two ranks, which save after step `SAVED` and call `step` with each batch.
SAVED = 12


def job_accelerate(data, folder, resumes, step):
    ours = accelerator()
    loader = ours.prepare(fastshard.DataLoader(data, 8, num_workers=1))
    if resumes:
        ours.load_state(folder)
    batches = (batch for _ in range(resumes, 2) for batch in loader)
    for number, batch in enumerate(batches, SAVED * resumes + 1):
        step(batch)
        if number == SAVED:
            ours.save_state(folder)


def job_transformers(data, folder, resumes, step):
    from transformers import Trainer

    arguments = trainer_arguments(folder, num_train_epochs=2, save_steps=SAVED, dataloader_num_workers=1)
    Trainer(Echo(step), arguments, train_dataset=data.map(as_inputs)).train(resumes or None)


def job_lightning(data, folder, resumes, step):
    from lightning.pytorch.callbacks import ModelCheckpoint

    saver = ModelCheckpoint(folder, "saved", every_n_train_steps=SAVED)
    trainer = lightning_trainer(2, max_epochs=2, enable_checkpointing=True, callbacks=[saver])
    loader = fastshard.DataLoader(data, 8, num_workers=1)
    trainer.fit(lightning_module(step), loader, ckpt_path=folder / "saved.ckpt" if resumes else None)


def job_distributed_checkpoint(data, folder, resumes, step):
    import torch.distributed.checkpoint as dcp

    loader = fastshard.WebLoader(data, None, num_workers=1).shuffle(4).batched(8, torch.tensor)
    if resumes:
        dcp.load({"loader": loader}, checkpoint_id=folder)
    batches = (batch for _ in range(resumes, 2) for batch in loader)
    for number, batch in enumerate(batches, SAVED * resumes + 1):
        step(batch)
        if number == SAVED:
            dcp.save({"loader": loader}, checkpoint_id=folder)


def job_torchdata(data, folder, resumes, step):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader, path = StatefulDataLoader(data, 8, num_workers=1), folder / f"state-{dist.get_rank()}"
    if resumes:
        loader.load_state_dict(torch.load(path))
    batches = (batch for _ in range(resumes, 2) for batch in loader)
    for number, batch in enumerate(batches, SAVED * resumes + 1):
        step(batch)
        if number == SAVED:
            torch.save(loader.state_dict(), path)


def run_until_killed(job, shards, folder):
    seen = []

    def step(batch):
        seen.append(batch.tolist())
        if len(seen) == SAVED + 2:
            (folder / f"seen-{dist.get_rank()}").write_text(json.dumps(seen))
            dist.barrier()
            os.killpg(0, signal.SIGKILL)

    os.setpgid(0, 0)  # so that it takes its workers along, and nobody else
    signal.alarm(60)
    folder.mkdir(exist_ok=True)
    job(shuffled(shards), folder, False, step)


def resume_after_the_kill(job, shards, folder):
    before, after = json.loads((folder / f"seen-{dist.get_rank()}").read_text()), []
    job(shuffled(shards), folder, True, lambda batch: after.append(batch.tolist()))
    assert after[:2] == before[SAVED:]
    ranks = everywhere(before[:SAVED] + after)
    assert len(ranks[0]) == len(ranks[1]) == 18
    for epoch in (slice(9), slice(9, None)):
        assert {number for steps in ranks for batch in steps[epoch] for number in batch} == set(ALL)


CHECKS = {name.removeprefix("check_"): value for name, value in dict(globals()).items() if name.startswith("check_")}
JOBS = {name.removeprefix("job_"): value for name, value in dict(globals()).items() if name.startswith("job_")}
