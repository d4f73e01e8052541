"""Writes a trained model for use elsewhere, with the recipe for its input."""

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipetrain.api.errors import InputError, RunFailed, choices
from pipetrain.api.members import members_of
from pipetrain.api.protocols import ModelMethods
from pipetrain.api.reading import reading_as
from pipetrain.build.float_types import cast_to_model_dtype, fit_without_autocast, input_floats
from pipetrain.build.units_hook import ToTargetUnits
from pipetrain.checkpoints.encoding import PREPROCESS_KEY
from pipetrain.inference.export_formats import WRITERS
from pipetrain.inference.export_weights import changes_values, fold_scale, main_output
from pipetrain.inference.trained_run import TrainedRun
from pipetrain.toolkit import OutputGuard, caller
from pipetrain.torch_utils import nested

# Another runtime adds in another order, so its outputs may differ by rounding.
_TOLERANCE = 1e-3
_SAMPLES_CHECKED = 8


def export(trained: TrainedRun, out: Path, model: str | None) -> dict[str, Any]:
    """The suffix of `out` chooses the format. A file that fails the check is not kept."""
    suffix = out.suffix.lower()
    if suffix not in WRITERS:
        raise InputError(f"{out}: the name's ending chooses the format; {choices(WRITERS)}")
    if suffix == ".onnx" and not all(map(find_spec, ("onnxscript", "onnxruntime"))):
        raise InputError("ONNX needs more packages: pip install onnx onnxscript onnxruntime")
    builder = trained.builder
    guard = OutputGuard(out, builder.folder, builder.plan.resolved)
    module, data = trained.build_model(model).cpu(), trained.saved["data"]
    output_note, hook = None, trained.units_hook(model)
    if hook is not None and suffix == ".safetensors":
        with torch.no_grad():
            output_note = _fold_into_weights(trained, module, hook)
    elif hook is not None:
        module.register_forward_hook(hook)
    metadata = {
        "step": trained.saved["step"],
        "input_shape": data["input_shape"],
        "input_dtype": data.get("input_dtype"),
        "classes": data.get("classes"),
        "task": trained.saved.get("task"),
        "output": output_note,
        # A model that the data does not feed, such as a generator, states its own input.
        "recipe": None if members_of(module, ModelMethods).example_input else _recipe(trained),
        "preprocess": nested.map_tensors(
            Tensor.tolist, trained.saved["components"].get(PREPROCESS_KEY)
        ),
    }
    # Past 2 GB, ONNX keeps its weights in a second file.
    with guard.files() as scratch, torch.no_grad():
        difference = WRITERS[suffix](
            module,
            lambda size: _example(trained, module, size),
            scratch / out.name,
            json.dumps(metadata),
        )
        if not difference <= _TOLERANCE:
            raise RunFailed(
                f"the exported model differs from the trained one by {difference:.3g} of its "
                f"largest output, so {out} was not written"
            )
    return {"path": out, "difference": difference, **metadata}


def _fold_into_weights(trained: TrainedRun, module: nn.Module, hook: ToTargetUnits) -> str | None:
    """Makes the weights answer in the target's units, or gives a note on what they answer in."""
    restore = trained.builder.view.data.preprocess_methods.restore
    if restore is not None:
        example = _example(trained, module, _SAMPLES_CHECKED)
        output = main_output(module, hook, example)
        if not (hook.fits(output) and changes_values(hook.convert, output)):
            return None
        if fold_scale(module, hook, example):
            return None
        if changes_values(restore, output):
            raise InputError(
                "a .safetensors holds only weights, and no layer of this model can take in the "
                "scaling of the target, so it would not answer in the target's units; give an "
                "--out that ends in .pt2 or .onnx"
            )
    # The file then gives what the loss takes, as a classifier's file gives logits.
    return (
        f"The model gives {hook.task.state_dict().get('outputs')}, as in training. A .pt2 or .onnx "
        "ends with the step from those to the target's values."
    )


def _recipe(trained: TrainedRun) -> Any:
    info = trained.builder.view.data
    if (describe := info.preprocess_methods.recipe) is not None:
        with reading_as(trained.attributes):
            recipe = nested.map_tensors(Tensor.tolist, describe())
        if isinstance(recipe, dict) and trained.builder.task.task.to_target_units() is not None:
            recipe.pop("output", None)  # The file answers in the target's units by itself.
        return recipe
    how = "Make a batch of samples as the pipeline's dataset and [loader] do"
    if info.preprocess is not None:
        name = trained.attributes["preprocess"]
        how += f", and pass it through {name}, whose state is under preprocess"
    return {"kind": "custom", "steps": [{"step": "custom", "how": f"{how}."}]}


def _example(trained: TrainedRun, module: nn.Module, size: int) -> Any:
    """A batch of inputs: noise for a plain float tensor, and otherwise training samples."""
    info = trained.builder.view.data
    if (example_input := members_of(module, ModelMethods).example_input) is not None:
        return example_input(size)
    is_time_first = trained.attributes.get("stored_input", {}).get("is_time_first")
    floats = input_floats(trained.builder)
    if info.input_shape is not None and floats and not is_time_first:
        dtype = floats.to_complex() if "complex" in str(info.input_dtype) else floats
        generator = torch.Generator().manual_seed(size)
        noise = torch.randn(size, *info.input_shape, generator=generator).to(dtype)
        return fit_without_autocast(trained.builder, module, noise)
    # A larger batch is not sliced, since its samples may lie along any axis.
    _, loaders = cast_to_model_dtype(trained.builder, *trained.data)

    def inputs(size: int) -> Any:
        batch = loaders["train"].replace(batch_size=size).first_batch()
        return nested.map_tensors(Tensor.cpu, batch.input)

    if loaders["train"].makes_own_batches:  # Such batches hold the targets too.
        with suppress(Exception):
            caller(module)(_forward_arguments(module, inputs(_SAMPLES_CHECKED)))
            return _forward_arguments(module, inputs(size))
    return inputs(size)


def _forward_arguments(module: nn.Module, batch: Any) -> Any:
    """A dict's keys that `forward` names, or as many of a list's items as `forward` requires."""
    parameters = inspect.signature(module.forward).parameters
    if isinstance(batch, Mapping):
        return {name: batch[name] for name in batch if name in parameters}
    if not isinstance(batch, list | tuple):
        return batch
    required = sum(
        parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        for parameter in parameters.values()
    )
    return batch[0] if required == 1 else batch[:required]
