"""Writes a model in each format, and measures how far the file's outputs are from the model's."""

import io
import json
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pipetrain.api.errors import InputError
from pipetrain.toolkit import caller
from pipetrain.torch_utils import compat, modes, nested, rng

Example = Callable[[int], Any]
"""Gives the model's input for a batch of that many samples."""


class _Positional(nn.Module):
    """Gives every model one calling convention for tracing: a flat list of tensors."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        super().__init__()
        self.model = model
        self._call, self._form = (
            caller(model),
            nested.map_tensors(lambda _: torch.empty(0), example),
        )

    def forward(self, *tensors: Tensor) -> Any:
        given = list(tensors)
        output = self._call(nested.map_tensors(lambda _: given.pop(0), self._form))
        # The file must load where the output's own class is not known.
        return vars(output) if is_dataclass(output) and not isinstance(output, Mapping) else output


def _write_safetensors(module: nn.Module, example: Example, path: Path, about: str) -> float:
    weights, metadata, others = {}, {"format": "pt", "pipetrain": about}, {}
    for key, each in module.state_dict().items():
        if nested.is_sparse(each):
            entries = each.to_sparse_coo().coalesce()
            weights[f"{key}.indices"], weights[f"{key}.values"] = (
                entries.indices(),
                entries.values(),
            )
            weights[f"{key}.shape"] = torch.tensor(each.shape)
        elif not isinstance(each, Tensor):
            others[key] = nested.map_tensors(Tensor.tolist, each)
        elif not is_lazy(each):
            # The format has no complex128.
            weights[key] = torch.view_as_real(each) if each.dtype == torch.complex128 else each
    if others:
        metadata["extra_state"] = json.dumps(others, default=str)
    copies = {key: each.clone().contiguous() for key, each in weights.items()}
    safetensors.torch.save_file(copies, path, metadata=metadata)
    # Equal weights give equal outputs, and need no input that the model accepts.
    stored = safetensors.torch.load_file(path)
    return _difference(weights, [stored[key] for key in weights])


def _write_program(module: nn.Module, example: Example, path: Path, about: str) -> float:
    traced_on, fresh = example(2), example(3)
    with _explained(path):
        expected, _ = _output(module, fresh)
        program = _traced(module, traced_on, fresh)
        # Through memory, since torch's own writer aborts the process if the disk is full.
        torch.export.save(program, content := io.BytesIO(), extra_files={"pipetrain.json": about})
        path.write_bytes(content.getbuffer())
        with path.open("rb") as file:
            loaded = torch.export.load(file).module()
        with rng.fork_rng(seed=0):
            return _difference(expected, loaded(*nested.tensors_in(fresh)))


def _write_onnx(module: nn.Module, example: Example, path: Path, about: str) -> float:
    import onnxruntime

    traced_on, fresh = example(2), example(3)
    with _explained(path):
        expected, is_random = _output(module, fresh)
    if is_random:
        raise InputError(
            "the model draws random numbers in evaluation mode, and ONNX would draw others, so the "
            "file cannot be checked; export a .pt2, or draw only when self.training is true"
        )
    names = _names("input", fresh)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with _explained(path):
        program = torch.onnx.export(
            _traced(module, traced_on, fresh),
            input_names=names,
            output_names=_names("output", expected, taken=names),
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        program.model.metadata_props["pipetrain"] = about
        program.save(path)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        feed = dict(zip(names, map(Tensor.numpy, nested.tensors_in(fresh)), strict=True))
        return _difference(expected, [torch.from_numpy(each) for each in session.run(None, feed)])


def _names(stem: str, value: Any, taken: Sequence[str] = ()) -> list[str]:
    """`stem` for one tensor. For several, the keys of a dict of them, or else numbered stems."""
    count = len(nested.tensors_in(value))
    if count == 1:
        return [stem]
    if isinstance(value, Mapping) and all(
        isinstance(each, Tensor) and key not in taken for key, each in value.items()
    ):
        return list(map(str, value))
    return [f"{stem}_{number}" for number in range(count)]


def _output(module: nn.Module, inputs: Any) -> tuple[Any, bool]:
    """Under seed 0, and whether it depends on the seed, as that of a VAE does."""

    def seeded(seed: int, torch_seed: int) -> Any:
        # A model may carry state from call to call in its buffers, which an export can do too.
        before = {name: it.clone() for name, it in module.named_buffers() if not is_lazy(it)}
        with rng.fork_rng(seed=seed):
            torch.default_generator.manual_seed(torch_seed)
            output = nested.map_tensors(Tensor.clone, caller(module)(inputs))
        for name, each in module.named_buffers():
            each.data = before.get(name, each)
        return output

    output = seeded(0, 0)
    if not nested.tensors_in(output):
        raise InputError(
            f"the model gives a {type(output).__name__}, and a traced model can give only tensors; "
            "let it return those, or export its weights as a .safetensors"
        )
    if _difference(output, seeded(1, 0)) > 0:
        raise InputError(
            "the model's output changes from call to call, and an export would repeat one draw; "
            "take random numbers from torch's global generator, and keep state in buffers"
        )
    return output, _difference(output, seeded(0, 1)) > 0


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Not every model can be traced, and torch says so in many types of error."""
    try:
        with warnings.catch_warnings(), compat.unchecked_distributions():
            warnings.simplefilter("ignore")  # They are about torch's own insides.
            yield
    except (OSError, InputError):
        raise
    except Exception as error:
        cause = re.sub(r"\x1b\[\d*m", "", str(error)).strip().partition("\n")[0]
        raise InputError(
            f"torch cannot make a {path.suffix} of this model that takes any batch size "
            f"({type(error).__name__}: {cause}); a .safetensors holds the weights of any model"
        ) from error


def _traced(module: nn.Module, example: Any, other: Any) -> torch.export.ExportedProgram:
    """Any batch size, and for integer inputs such as tokens, any length that the model allows."""
    tensors = tuple(nested.tensors_in(example))
    dynamic = tuple(
        {
            axis: torch.export.Dim.AUTO
            for axis, (size, other_size) in enumerate(zip(one.shape, two.shape, strict=True))
            if axis == 0 or size != other_size or not one.is_floating_point()
        }
        for one, two in zip(tensors, nested.tensors_in(other), strict=True)
    )
    plain = modes.copy_of(module).to(memory_format=torch.contiguous_format)
    return torch.export.export(
        _Positional(plain, example).eval(), tensors, dynamic_shapes=(dynamic,)
    )


def _difference(expected: Any, found: Any) -> float:
    pairs = zip(nested.tensors_in(expected), nested.tensors_in(found), strict=True)
    return float(torch.tensor([0, *(_gap(a, b) for a, b in pairs if a.numel())]).max())


def _gap(expected: Tensor, found: Tensor) -> float:
    """The largest difference, as a share of the largest value that is finite."""
    dtype = torch.promote_types(expected.dtype, torch.float64)
    expected, found = expected.to_dense().to(dtype), found.to_dense().to(dtype)
    gap = torch.where(expected == found, 0, expected - found).abs().max()
    return float(gap / expected.abs().nan_to_num(posinf=0).max().clamp(min=1e-6))


WRITERS = {".safetensors": _write_safetensors, ".onnx": _write_onnx, ".pt2": _write_program}
