"""The components of the jobs in test_processes.py, which copies this file as parts.py."""

import os
import random
import signal
import time

import torch
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint

import pipetrain


def data(as_items: bool = False, ignored: bool = False, masked: bool = False, train: int = 41):
    def split(size, seed):
        x = torch.randn(size, 1, 4, 4, generator=torch.Generator().manual_seed(seed))
        y = x.flatten(1)[:, :3].argmax(1)
        if ignored:
            y[torch.arange(size) % 3 == 1] = -100
        tensors = torch.utils.data.TensorDataset(x, y)
        return list(tensors) if as_items else tensors

    splits = {"train": split(train, 0), "valid": split(101, 1), "test": split(9, 2)}
    return pipetrain.Data(**splits, classes=["0", "1", "2"], preprocess=mask) if masked else splits


def mask(batch):
    batch.target[batch.input[:, 0, 3, 3] > 1] = -100
    return batch._replace(input=batch.input * 2)


def doubled():
    return Net().double()


class Net(nn.Sequential):
    def __init__(self, norm: bool = False, dropout: float = 0.0):
        super().__init__(
            nn.Conv2d(1, 4, 3, bias=False),
            nn.BatchNorm2d(4) if norm else nn.Identity(),
            nn.Tanh(),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(16, 3),
        )
        self.spare = nn.Parameter(torch.ones(1))

    def forward(self, x):
        pipetrain.publish("seen", len(x), reduce="sum")
        return super().forward(x)


class Experts(nn.Module):
    """The rare expert serves a few samples, so a step has it in one process, in both or in none."""

    def __init__(self, checkpointed: bool = False, sparse: bool = False):
        super().__init__()
        self.first, self.rare, self.last = nn.Linear(16, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.table, self.never = nn.Embedding(2, 8, sparse=sparse), nn.Linear(1, 1)
        self.checkpointed = checkpointed

    def forward(self, x):
        hidden, chosen = self.first(x.flatten(1)), x.flatten(1).sum(1, keepdim=True) > 5
        if chosen.any():
            rare = (
                checkpoint(self.rare, hidden, use_reentrant=True)
                if self.checkpointed and self.training
                else self.rare(hidden)
            )
            hidden = hidden + chosen * (rare + self.table(chosen[:, 0].long()))
        return self.last(hidden.tanh())


class Lazy(nn.Sequential):
    def __init__(self):
        layers = [nn.LazyConv2d(4, 3, bias=False), nn.LazyBatchNorm2d(), nn.Flatten()]
        super().__init__(*layers, nn.LazyLinear(3))


def exchanges():
    return torch.distributed.group.WORLD._get_sequence_number_for_group()


class Counting(nn.Sequential):
    """Publishes the count of collective calls, at its start and before its last gradient."""

    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(16, 600), nn.Linear(600, 600), nn.Linear(600, 3))
        self.append(nn.Identity())[-1].never = nn.Parameter(torch.ones(1))
        self[1].weight.register_hook(lambda _: pipetrain.publish("midway", exchanges()))

    def forward(self, x):
        pipetrain.publish("exchanges", exchanges())
        return super().forward(x)


def dawdle(output, target):
    time.sleep(0.2 * (os.environ["RANK"] == "1"))
    return nn.functional.cross_entropy(output, target)


class Rivals:
    def __init__(self, run: pipetrain.RunView):
        self.run = run

    def __call__(self, batch, update):
        main, critic = self.run.models["main"], self.run.models["critic"]

        def objective(name, sign):
            def measure(part):
                output = main(part.input)
                loss = nn.functional.softplus(sign * critic(output)).mean()
                return pipetrain.Outcome({name: loss}, output)

            return measure

        update(objective("critic", 1), optimizers=["critic"])
        return update(objective("main", -1), optimizers=["main"])


class Replicas:
    """Fails the job unless every process has the same weights after every step."""

    def __init__(self, run: pipetrain.RunView):
        self.run = run

    def after_step(self):
        if torch.distributed.is_initialized():
            models = nn.ModuleDict(self.run.models)
            own = nn.utils.parameters_to_vector(models.parameters()).detach()
            every = [own.clone() for _ in range(torch.distributed.get_world_size())]
            torch.distributed.all_gather(every, own)
            assert all(torch.equal(own, other) for other in every)


class Mishap:
    def __init__(self, run: pipetrain.RunView, step: int, what: str):
        self.run, self.step, self.what = run, step, what

    def after_step(self):
        happened = self.run.folder / "happened"
        if os.environ.get("RANK") == "1" and self.run.step == self.step and not happened.exists():
            happened.touch()
            if self.what == "raise":
                raise ValueError("one rank has a fault")
            if self.what == "stop":
                return "one rank has had enough"
            os.kill(os.getpid(), getattr(signal, self.what))
        return None


class Announced:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        pipetrain.publish("read", 1, reduce="sum")
        return self.items[index]


class Flowing(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return (self.items[index] for index in range(len(self.items)))


def announced(stream: bool = False):
    splits = {name: Announced(items) for name, items in data(as_items=True).items()}
    return {name: Flowing(items) for name, items in splits.items()} if stream else splits


class Ticking:
    def after_step(self):
        pipetrain.publish("ticks", 1, reduce="sum")


class Watcher:
    def __init__(self):
        self.mean = torchmetrics.MeanMetric()

    def report(self, split, rows):
        self.mean.update(rows["loss"][-1].item())
        self.mean.compute()


class Odd(Net):
    """Has a cache that grows with its inputs, a sparse buffer, and a loss that comes and goes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.register_buffer("links", torch.eye(3).to_sparse(), persistent=False)

    def forward(self, x):
        self.cache = torch.zeros(max(len(self.cache), int(x.max() * 100)))
        output = (self.links @ super().forward(x).T).T
        if (x.flatten(1).sum(1) > 5).any():
            pipetrain.add_loss("rare", 0 * output.sum())
        return output


class Penalised:
    def __init__(self, run: pipetrain.RunView):
        self.model = run.models["main"]

    def __call__(self, batch, update):
        return update(self.objective)

    @torch.enable_grad()
    def objective(self, part):
        inputs = part.input.clone().requires_grad_()
        output = self.model(inputs)
        (slope,) = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
        return pipetrain.Outcome({"main": slope.square().mean()}, output)


class Fickle:
    """Decides by a coin how often to update, and says what noise this process drew."""

    def __init__(self, run: pipetrain.RunView):
        self.run = run

    def __call__(self, batch, update):
        for turn in range(1 + (random.random() < 0.5)):
            pipetrain.publish(f"noise{os.environ['RANK']}_{turn}", torch.rand(()))
            output = update(self.objective)
        return output

    def objective(self, part):
        output = self.run.models["main"](part.input)
        return pipetrain.Outcome({"main": nn.functional.cross_entropy(output, part.target)}, output)


class Langevin(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.add_(0.01 * torch.randn_like(parameter))


def langevin(params):
    return Langevin(params, lr=0.1)


class Forgetting:
    def __init__(self, run: pipetrain.RunView):
        self.layer = run.models["main"][-1]

    def after_step(self):
        self.layer.reset_parameters()


class Switching(Net):
    def __init__(self, to: bool):
        super().__init__()
        self.to_flag = to
        self[0].requires_grad_(not to)

    def forward(self, x):
        self[0].requires_grad_(self.to_flag)
        return super().forward(x)


class HalfLazy(Net):
    def __init__(self):
        super().__init__()
        self[1].never = nn.LazyLinear(1)
