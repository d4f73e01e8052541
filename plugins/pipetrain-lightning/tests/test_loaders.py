"""Loaders and data hooks under pipetrain, against Lightning's own Trainer."""

import multiprocessing
import signal
from collections import namedtuple
from functools import partial

import lightning
import numpy as np
import pytest
import torch
from lightning_kit import lightning_trainer
from pipeline_kit import in_empty_folder  # noqa: F401
from pipetrain_lightning import fit
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset
from training_kit import assert_same_run

import pipetrain
from pipetrain import InputError
from pipetrain.inference.trained_run import TrainedRun
from pipetrain.testing import simulated_gpu
from pipetrain.training.evaluate import evaluate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

EPOCHS = {"run.length": "3 epochs"}
Pair = namedtuple("Pair", "number stage")


class Fields(dict):
    pass


class Numbers(data.Dataset):
    stage = 0

    def __init__(self, start=0, count=10):
        self.start, self.count = start, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return Pair(np.float64(self.start + index + 2**-30), self.stage)


class OwnGenerator(Numbers):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(3)

    def __getitem__(self, index):
        return Pair(index + self.generator.random(), self.stage)


class GlobalRandom(Numbers):
    def __getitem__(self, index):
        return Pair(index + torch.rand(()), self.stage)


class Stream(data.IterableDataset):
    stage = passes = 0

    def __init__(self, start=0):
        self.start = start

    def __iter__(self):
        self.passes += 1
        worker = data.get_worker_info()
        for number in range(worker.id if worker else 0, 10, worker.num_workers if worker else 1):
            yield Pair(self.start + number + self.passes / 10, self.stage)


class Buckets(data.Sampler):
    """A batch sampler with state: each pass reshuffles the previous order of uneven batches."""

    def __init__(self):
        self.batches, self.generator = [[0], [1, 2, 3], [4, 5], [6, 7, 8, 9]], seeded()

    def __len__(self):
        return 4

    def __iter__(self):
        self.batches = [
            self.batches[position] for position in torch.randperm(4, generator=self.generator)
        ]
        return iter(self.batches)


class Doubling(DataLoader):
    def __iter__(self):
        return (Pair(2 * batch.number, batch.stage) for batch in super().__iter__())


def seeded():
    return torch.Generator().manual_seed(5)


def as_fields(items):
    return Fields(items=torch.tensor(items), name=str(len(items)))


def shift(worker):
    data.get_worker_info().dataset.start += 100


def describe(batch):
    if isinstance(batch, torch.Tensor):
        return str(batch.dtype), batch.tolist()
    if isinstance(batch, str | int | float):
        return batch
    parts = batch.values() if isinstance(batch, dict) else batch
    return type(batch).__name__, [describe(part) for part in parts]


class BatchRecorder(lightning.LightningModule):
    """Records every batch, and sets the dataset's `stage` at the start of each epoch."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def on_train_epoch_start(self):
        if isinstance(getattr(loader := self.trainer.train_dataloader, "dataset", 0), data.Dataset):
            loader.dataset.stage = self.current_epoch + 1

    def on_validation_epoch_start(self):
        if isinstance(loader := self.trainer.val_dataloaders, DataLoader):
            loader.dataset.stage = self.current_epoch + 10

    def training_step(self, batch, batch_idx):
        self.seen.append(("train", batch_idx, describe(batch)))
        return self.weight**2

    def validation_step(self, batch, batch_idx):
        self.seen.append(("valid", batch_idx, describe(batch)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Tested(BatchRecorder):
    __test__ = False

    def test_step(self, batch, batch_idx):
        self.seen.append(("test", batch_idx, describe(batch)))


def held_out(size=3, **options):
    return DataLoader(Numbers(50, 7), size, **options)


def tensors(**options):
    rows = TensorDataset(torch.arange(12.0).double(), torch.arange(12))
    return DataLoader(data.Subset(rows, range(11, 1, -1)), 4, **options)


def one_dataset():
    rows = Numbers(count=14)
    train = data.SubsetRandomSampler(range(4, 14), seeded())
    return DataLoader(rows, 4, sampler=train), DataLoader(rows, 2, sampler=[3, 0, 1])


def weighted():
    sampler = data.WeightedRandomSampler(range(10), 13, generator=seeded())
    return DataLoader(Numbers(), 4, sampler=sampler), held_out()


def distributed():
    return DataLoader(rows := Numbers(), 2, sampler=data.DistributedSampler(rows, 1, 0)), held_out()


def with_workers(**options):
    train = DataLoader(Numbers(), 5, True, generator=seeded(), num_workers=1, **options)
    return train, held_out(num_workers=1, **options)


def slow(make):
    return pytest.param(make, marks=pytest.mark.slow)


LOADERS = {
    "own sizes": lambda: (DataLoader(Numbers(), 3, drop_last=True), held_out(2, drop_last=True)),
    "collate": lambda: (DataLoader(Numbers(), 4, collate_fn=as_fields), held_out()),
    "ragged": lambda: (DataLoader(torch.ones(10).split([1, 2, 3, 4]), 3, collate_fn=list), None),
    "shuffle": lambda: (DataLoader(Numbers(), 2, True, generator=seeded()), held_out()),
    "tensors": lambda: (tensors(shuffle=True, generator=seeded()), held_out()),
    "one dataset": one_dataset,
    "weighted": weighted,
    "set_epoch": distributed,
    "batch sampler": lambda: (DataLoader(Numbers(), batch_sampler=Buckets()), held_out()),
    "own generator": lambda: (DataLoader(OwnGenerator(), 3), held_out()),
    "stream": lambda: (DataLoader(Stream(), 3), DataLoader(Stream(50), 4)),
    "own __iter__": lambda: (Doubling(Numbers(), 3, True, generator=seeded()), held_out()),
    "no batch_size": lambda: (DataLoader(Numbers(count=4), None), None),
    "no DataLoader": lambda: (Stream(), None),
    "workers": slow(lambda: with_workers(worker_init_fn=shift)),
    "persistent workers": slow(lambda: with_workers(persistent_workers=True)),
    "stream in workers": slow(lambda: (DataLoader(Stream(), 3, num_workers=2), None)),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_the_batches_are_lightnings_also_after_a_resume(make):
    lightning_trainer(max_epochs=3).fit(theirs := BatchRecorder(), *make())
    for until in ("1 step", "2 epochs", None):
        fit(
            ours := BatchRecorder(),
            *make(),
            out="run",
            overrides=EPOCHS,
            until=until,
            resume=until != "1 step",
        )
    assert ours.seen == theirs.seen
    assert not multiprocessing.active_children()


class GlobalRandomStream(data.IterableDataset):
    def __iter__(self):
        return map(GlobalRandom().__getitem__, range(10))


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(GlobalRandom(), 3, shuffle=True),
        slow(lambda: DataLoader(GlobalRandom(), 3, shuffle=True, num_workers=2)),
        slow(lambda: DataLoader(GlobalRandomStream(), 3, num_workers=1, persistent_workers=True)),
    ],
)
def test_draws_from_the_global_generators_resume_exactly(make):
    def train(out, **options):
        fit(module := BatchRecorder(), make(), out=out, overrides=EPOCHS, **options)
        return module.seen

    whole, _ = train("whole"), train("run", until="6 steps")
    assert train("run", resume=True) == whole
    assert len({number for *_, (_, ((_, numbers), _)) in whole for number in numbers}) == 30


def test_the_same_loader_objects_resume_though_a_hook_has_changed_them():
    lightning_trainer(max_epochs=3).fit(theirs := BatchRecorder(), *LOADERS["shuffle"]())
    ours, loaders = BatchRecorder(), LOADERS["shuffle"]()
    fit(ours, *loaders, out="run", overrides=EPOCHS, until="7 steps")
    fit(ours, *loaders, out="run", overrides=EPOCHS, resume=True)
    assert ours.seen == theirs.seen


def test_a_run_that_is_stopped_during_the_test_resumes_there():
    class Shuffled(Splits):
        def test_dataloader(self):
            return DataLoader(Numbers(90), 2, shuffle=True)

    class Stopping(Tested):
        def on_test_start(self):
            self.trainer.test_dataloaders.dataset.stage = 7

        def on_test_batch_end(self, outputs, batch, batch_idx):
            if batch_idx in stops:
                signal.raise_signal(signal.SIGTERM)

    stops = []
    fit(whole := Stopping(), Shuffled(), out="whole")
    stops.append(1)
    with pytest.raises(SystemExit):
        fit(Stopping(), Shuffled(), out="run")
    fit(resumed := Stopping(), Shuffled(), out="run", resume=True)
    assert resumed.seen == whole.seen


def test_a_resume_does_not_restore_half_of_a_datasets_cache():
    class Sharded(Numbers):
        shard = rows = None

        def __getitem__(self, index):
            if self.shard != index // 5:
                self.shard, self.rows = index // 5, Numbers(index // 5 * 5)
            return self.rows[index % 5]

    lightning_trainer(max_epochs=3).fit(theirs := BatchRecorder(), DataLoader(Sharded(), 2))
    fit(BatchRecorder(), DataLoader(Sharded(), 2), out="run", overrides=EPOCHS, until="6 steps")
    fit(ours := BatchRecorder(), DataLoader(Sharded(), 2), out="run", overrides=EPOCHS, resume=True)
    assert ours.seen == theirs.seen


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, number):
        return number * self.factor


class Transformed(Numbers):
    def __init__(self):
        super().__init__()
        self.transform, self.spare = Scale(1), partial(pow, exp=2)

    def __getitem__(self, index):
        return Pair(self.transform(index), self.stage)


def replacing(make, epochs):
    class Replacing(BatchRecorder):
        def on_train_epoch_start(self):
            if self.current_epoch in epochs:
                dataset = self.trainer.train_dataloader.dataset
                dataset.transform = make(dataset, self.current_epoch)

    return Replacing(), DataLoader(Transformed(), 5)


def adding(dataset, epoch):
    return lambda number: number + epoch


@pytest.mark.parametrize(
    ("make", "epochs", "until", "is_refused"),
    [
        (lambda dataset, epoch: Scale(3), [1], "3 steps", False),
        (lambda dataset, epoch: dataset.spare, [0], "3 steps", False),
        (adding, [0, 1, 2], "1 epoch", False),
        (adding, [0, 1, 2], "3 steps", True),
        (adding, [0], "1 epoch", True),
    ],
)
def test_a_resume_restores_a_transform_that_a_hook_set_or_stops(make, epochs, until, is_refused):
    theirs, loader = replacing(make, epochs)
    lightning_trainer(max_epochs=3).fit(theirs, loader)
    fit(*replacing(make, epochs), out="run", overrides=EPOCHS, until=until)
    ours, loader = replacing(make, epochs)
    if is_refused:
        with pytest.raises(InputError, match=r"dataset\.transform of the train loader"):
            fit(ours, loader, out="run", overrides=EPOCHS, resume=True)
    else:
        fit(ours, loader, out="run", overrides=EPOCHS, resume=True)
        assert ours.seen == theirs.seen


def test_the_pipelines_batch_size_and_split_apply_to_the_loader():
    overrides = {"loader.batch_size": 3, "split.valid": 2}
    run = fit(module := BatchRecorder(), DataLoader(Numbers(), 5), out="run", overrides=overrides)
    assert (run.train["size"].tolist(), run.valid["size"].tolist()) == ([3, 3, 2], [2])
    numbers = [int(number) for *_, (_, ((_, rows), _)) in module.seen for number in rows]
    assert sorted(numbers) == list(range(10))
    loader = DataLoader(Numbers(), batch_sampler=Buckets())
    with pytest.raises(InputError, match=r"loader\.batch_size"):
        fit(BatchRecorder(), loader, out="other", overrides=overrides)


@pytest.mark.slow
def test_batches_from_workers_reach_a_gpu_with_no_wait():
    class Placed(BatchRecorder):
        def training_step(self, batch, batch_idx):
            self.seen.append((type(batch).__name__, batch["items"].device.type))
            return self.weight**2

    loader = DataLoader(Numbers(), 5, collate_fn=as_fields, num_workers=1, pin_memory=True)
    with simulated_gpu():
        fit(module := Placed(), loader, out="run", overrides={"run.device": "cuda"})
    assert module.seen == [("Fields", "cuda")] * 2


def test_validation_leaves_out_what_train_draws_from_the_same_dataset():
    rows = Numbers()
    valid = DataLoader(rows, batch_sampler=Buckets(), collate_fn=as_fields)
    run = fit(BatchRecorder(), DataLoader(rows, 2, sampler=range(5)), valid, out="run")
    assert sorted(run.valid["size"]) == [1, 4]


DATA_HOOKS = [
    *("prepare_data", "setup", "teardown", "train_dataloader", "val_dataloader", "test_dataloader"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
]


class Splits(lightning.LightningDataModule):
    count = 0

    def train_dataloader(self):
        return DataLoader(Numbers(count=4), 2)

    def val_dataloader(self):
        return held_out(7)

    def test_dataloader(self):
        return DataLoader(Numbers(2, 4), 2)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.count += 1
        return Pair(batch.number, batch.stage + self.count)


def with_recorded_hooks(base, hooks, calls):
    def recording(name):
        def hook(self, *arguments, **options):
            stage = self.trainer.state.stage if "transfer" in name else options.get("stage")
            calls.append((base.__name__, name, self.trainer.state.fn, stage))
            return getattr(base, name)(self, *arguments, **options)

        return hook

    return type("Recording", (base,), {name: recording(name) for name in hooks})()


def test_the_data_hooks_come_in_lightnings_order():
    def pair(calls):
        hooks = [*DATA_HOOKS[:3], "configure_optimizers", "on_fit_start", "on_train_start"]
        hooks += ["on_train_batch_start", "on_fit_end", "on_test_start"]
        splits = type("Apart", (Splits,), {"test_dataloader": lambda self: DataLoader(Numbers(90))})
        return with_recorded_hooks(Tested, hooks, calls), with_recorded_hooks(
            splits, DATA_HOOKS, calls
        )

    ours, theirs, trainer = [], [], lightning_trainer(max_epochs=3)
    trainer.fit(*(objects := pair(theirs)))
    trainer.test(*objects, verbose=False)
    fit(*pair(ours), out="run", overrides=EPOCHS)
    assert ours == theirs


def test_a_data_modules_state_and_attributes_survive_a_resume():
    class Stateful(Splits):
        total = 0

        def on_before_batch_transfer(self, batch, dataloader_idx):
            self.total = [*self.total, 1] if self.total else [1]
            return Pair(batch.number + len(self.total), batch.stage)

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    lightning_trainer(max_epochs=3).fit(theirs := BatchRecorder(), Stateful())
    fit(BatchRecorder(), Stateful(), out="run", overrides=EPOCHS, until="3 steps")
    fit(ours := BatchRecorder(), Stateful(), out="run", overrides=EPOCHS, resume=True)
    assert ours.seen == theirs.seen


def test_evaluate_and_a_fork_have_the_data_as_the_hooks_left_it():
    class Staging(BatchRecorder):
        def on_validation_epoch_start(self): ...

        def on_train_epoch_start(self):
            self.trainer.val_dataloaders.dataset.stage = self.current_epoch + 1

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", -batch.stage.float().mean())

    class Plain(Splits):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch

    run = fit(Staging(), Plain(), out="run", overrides={"run.length": "2 epochs"})
    live = {"models.main": Staging(), "data.source.use": lambda: Plain()}
    scored = evaluate(TrainedRun.open("run", "last", live), "valid", None)[1]
    assert scored.valid["loss"].tolist() == run.valid["loss"].tolist()[1:]
    assert_same_run(
        pipetrain.fork("run", step=3, out="fork", overrides=live), run, splits=("train", "valid")
    )


@pytest.mark.parametrize("until", [None, "1 step"])
def test_a_warm_start_leaves_its_parents_training_samples_out_of_the_test(until):
    fit(BatchRecorder(), DataLoader(Numbers(5, 1)), held_out(), out="parent")
    run = fit(Tested(), Splits(), out="run", overrides={"run.weights": "parent"}, until=until)
    if until:
        run = fit(Tested(), Splits(), out="run", overrides={"run.weights": "parent"}, resume=True)
    assert run.test["size"].tolist() == [1]  # Of 2, 3, 4 and 5, train has the first two.


def test_a_test_split_from_setup_is_audited_in_the_run_and_by_evaluate():
    run = fit(Tested(), Splits(), out="run")
    audit = run.events[run.events["kind"] == "audit"]["detail"].iloc[-1]
    assert audit["left_out"]["test"]["copies of train"]["count"] == 2
    assert run.test["size"].tolist() == [2]
    live = {"models.main": Tested(), "data.source.use": Splits}
    split, scored = evaluate(TrainedRun.open("run", None, live), None, None)
    assert (split, scored.test["size"].tolist()) == ("test", [2])
    assert scored.attributes["held_out"], scored.attributes["notes"]
