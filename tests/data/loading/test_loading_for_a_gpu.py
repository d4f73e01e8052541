"""How batches reach a simulated GPU."""

import gc
import re
from pathlib import Path

import pytest
import torch
from pipeline_kit import overlay
from torch import nn
from torch.nn.utils import rnn
from torch.utils.data import IterableDataset, TensorDataset, default_collate
from training_kit import assert_same_run, each_batch, points, small

import pipetrain
from pipetrain.data.loading import gpu_rows
from pipetrain.testing import check_device, check_resume, simulated_gpu

PAGE = Path(__file__).parents[3] / "docs" / "devices.md"


def on_gpu(pipeline, **options):
    with simulated_gpu(**options):
        return pipetrain.train(pipeline)


def test_splits_of_one_dataset_cache_each_sample_once(monkeypatch):
    monkeypatch.setattr(gpu_rows, "_BYTES_AT_ONCE", 2**17)
    data, used = points(400, features=1000), []
    pipeline = small(
        data={"train": data},
        run={"length": "2 epochs"},
        split={"valid": 0.1, "test": 0.1},
        loader={"batch_size": 100, "shuffle": True},
        model={"use": "mlp", "hidden": []},
    )
    watching = {"r": each_batch(lambda *_: used.append(torch.cuda.memory_allocated()))}
    run = on_gpu(pipeline | {"reporters": watching})
    assert 1 < max(used) / data.tensors[0].nbytes < 1.7  # A batch is a quarter of it.
    assert_same_run(run, pipetrain.train(pipeline))


@pytest.mark.parametrize(
    ("loader", "peak", "is_kept"),
    [({}, 0, True), ({}, 2**24, False), ({"keep_on_gpu": False}, 0, False)],
)
def test_data_is_cached_on_the_gpu_only_in_memory_that_the_first_epoch_left_free(
    loader, peak, is_kept, monkeypatch
):
    def look(run, *_):
        kept.append(torch.cuda.memory_allocated() > data.tensors[0].nbytes)
        patch.setattr(
            torch.cuda, "max_memory_reserved", lambda _: max(peak, torch.cuda.memory_reserved())
        )

    data, kept = points(1000, features=1000), []
    pipeline = small(
        data={"train": data},
        run={"length": "12 steps"},
        loader={"batch_size": 100} | loader,
        model={"use": "mlp", "hidden": []},
        reporters={"r": each_batch(look)},
    )
    with simulated_gpu(memory=2**24), monkeypatch.context() as patch:
        pipetrain.train(pipeline)
    assert kept == [False] * 10 + [is_kept] * 2


def test_free_memory_changes_no_result():
    draws = torch.Generator().manual_seed(0)
    images = torch.randint(256, (20, 3, 48, 48), dtype=torch.uint8, generator=draws)
    pipeline = small(
        data={"train": TensorDataset(images, torch.arange(20) % 3)},
        split={"valid": 4},
        run={"length": "2 epochs"},
        loader={"shuffle": True, "augment": [{"use": "vision.resized_crop"}]},
    )
    assert_same_run(on_gpu(pipeline, memory=10), on_gpu(pipeline))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(list(points(50)))


class Expanded:
    """Its inputs are one row, repeated without a copy."""

    def __len__(self):
        return 50

    def get_batch(self, rows):
        return torch.ones(4).expand(len(rows), 4), rows % 3


@pytest.mark.parametrize("train", [points(50), list(points(50)), Stream(), Expanded()], ids=type)
def test_data_that_is_not_cached_on_the_gpu_is_pinned_and_prefetched(train, monkeypatch):
    class Noting(nn.Linear):
        def forward(self, inputs):
            ahead.append(len(copied))
            assert inputs.data_ptr() in [copy.data_ptr() for copy in copied]
            return super().forward(inputs)

    ahead, copied = [], []
    augment = [type("Same", (), {"transform_batch": lambda self, batch, generator: batch})()]
    pipeline = small(data={"train": train}, loader={"augment": augment})
    with simulated_gpu(memory=10), monkeypatch.context() as patch:
        # Only a copy on the side stream is handed to the main one like this.
        patch.setattr(torch.Tensor, "record_stream", lambda tensor, _: copied.append(tensor))
        pipetrain.train(pipeline | {"model": Noting(4, 3)})
    assert ahead[:6] == [4, 6, 8, 10, 12, 14]  # An input and a target for each batch.


class Louder:
    batches = 0

    def transform_batch(self, batch, generator):
        self.batches += 1
        return batch._replace(input=batch.input * self.batches)

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [list, lambda data: data], ids=["samples", "tensors"])
def test_reading_ahead_puts_no_state_ahead_of_a_checkpoint(wrap):
    with simulated_gpu(memory=10):
        check_resume(small(data={"train": wrap(points(50))}, loader={"augment": [Louder()]}))


@pytest.mark.parametrize("there", [(True, True), (True, False), (False, True)])
def test_a_datasets_tensors_may_be_on_the_gpu_already(there):
    with simulated_gpu():
        tensors = zip(points(50).tensors, there, strict=True)
        data = TensorDataset(*(tensor.cuda() if moved else tensor for tensor, moved in tensors))
        run = pipetrain.train(small(data={"train": data}))
    assert_same_run(run, pipetrain.train(small(data={"train": points(50)})))


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device):
        return Graph(self.nodes.to(device, non_blocking=True))


def test_packed_sequences_and_objects_that_move_themselves():
    def collate(items):
        inputs, targets = default_collate(items)
        return {
            "words": rnn.pack_sequence(list(inputs[..., None])),
            "graph": Graph(inputs),
        }, targets

    class Both(nn.GRU):
        def forward(self, words, graph):
            return super().forward(words)[1][0] + graph.nodes[:, :3]

    pipeline = small(model={"use": lambda: Both(1, 3)}, loader={"collate": collate})
    assert_same_run(on_gpu(pipeline), pipetrain.train(pipeline), 1e-6)


def test_a_tensor_left_on_the_cpu_is_reported_with_the_fix():
    def data():
        mean = torch.ones(4)
        return pipetrain.Data(
            points(8), preprocess=lambda value: value._replace(input=value.input - mean)
        )

    with pytest.raises(RuntimeError, match=r"\.to\(tensor\.device\)"):
        on_gpu(small(data={"use": data}))


@pytest.mark.slow
def test_workers_never_touch_the_gpu():
    data = {"use": "random_images", "size": 4, "train": 20, "valid": 8, "test": 0}
    pipeline = small(data=data, loader={"workers": 1, "augment": [torch.neg]})
    assert_same_run(on_gpu(pipeline), pipetrain.train(pipeline))


@pytest.mark.slow
def test_the_manuals_transform_and_preprocessor_work_on_a_gpu():
    names = {"torch": torch}
    exec(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[0], names)
    data = {"use": lambda: pipetrain.Data(points(50), preprocess=names["Centre"]())}
    check_device(small(data=data, loader={"augment": [names["Noise"]()]}))


@pytest.mark.slow
def test_the_manuals_tests_pass():
    overlay("[data]\nsize = 4\ntrain = 16\nvalid = 4\ntest = 0\n", "pipeline.toml")
    names = {"pipetrain": pipetrain}
    exec(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], names)
    names["test_on_a_gpu"]()
    names["test_a_run_of_any_length"]()


def test_a_preprocessor_that_is_a_module_is_moved():
    class Centre(nn.Module):
        def fit(self, batches):
            self.register_buffer("mean", next(iter(batches)).input.mean(0))

        def forward(self, batch):
            return batch._replace(input=batch.input - self.mean)

    pipeline = small(data={"use": lambda: pipetrain.Data(points(50), preprocess=Centre())})
    assert_same_run(on_gpu(pipeline), pipetrain.train(pipeline))


def test_a_warm_start_renumbers_classes_on_the_gpu_without_a_sync():
    def named(*classes):
        return {"use": lambda: pipetrain.Data(points(50), classes=classes)}

    parent = pipetrain.train(small(data=named("a", "b", "c")))
    pipeline = small(data=named("c", "a", "b"), run={"weights": parent.folder, "length": "9 steps"})
    pipeline["loader"]["augment"] = [{"use": "vision.mixup"}]
    assert_same_run(on_gpu(pipeline, memory=10), pipetrain.train(pipeline))


@pytest.mark.slow
def test_workers_free_none_of_the_parents_garbage(tmp_path):
    """It may hold CUDA tensors, and freeing one aborts a forked process."""

    class Garbage(list):
        def __del__(self):
            if torch.utils.data.get_worker_info():
                (tmp_path / "freed").touch()

    class Collecting(list):
        def __getitem__(self, index):
            if torch.utils.data.get_worker_info():
                assert gc.isenabled()
                gc.collect()
            return super().__getitem__(index)

    def leave_garbage():
        cycle = Garbage()
        cycle.append(cycle)
        return nn.Linear(4, 3)

    data = {"train": Collecting(points(16))}
    gc.disable()
    try:
        run = pipetrain.train(small(data=data, model={"use": leave_garbage}, loader={"workers": 2}))
        assert not gc.isenabled()
    finally:
        gc.enable()
    assert len(run.train) == 2
    assert not (tmp_path / "freed").exists()
