"""The test split of `Data(load_test=...)`, which is loaded and audited when training has ended."""

from dataclasses import replace

from pipetrain.data.kept.loaders import AS_READ
from pipetrain.data.prepare import PreparedData, as_split
from pipetrain.data.splits.assignment import assign
from pipetrain.data.splits.inherited import InheritedData
from pipetrain.pipeline.plan import Plan
from pipetrain.torch_utils import rng


def with_test(data: PreparedData, plan: Plan) -> PreparedData:
    """It has no test split if the data gave none, or if train has all of its samples."""
    kept = data.kept
    if kept is None or kept.load_test is None:
        return data
    load, kept.load_test = kept.load_test, None
    # Under a seed of its own, so that a resume and `evaluate` get the same samples.
    with rng.fork_rng(data.to_device.device, seed=rng.derive(plan.run.seed, "load test")):
        if (loader := load()) is None:
            return data
        test = as_split("test", kept.add({"test": loader})["test"], AS_READ, None)
        sample_hashes = data.assignment.sample_hashes.with_test(test)
        inherited = InheritedData(parent=kept.parent, only_evaluates=True)
        with kept.looking():
            assignment = assign(sample_hashes, plan.split, inherited)
    found = sample_hashes.apply(assignment.split)
    splits = {**data.splits, **({"test": found["test"]} if "test" in found else {})}
    info = replace(data.info, sizes={name: samples.size for name, samples in splits.items()})
    return replace(data, splits=splits, info=info, assignment=assignment)
