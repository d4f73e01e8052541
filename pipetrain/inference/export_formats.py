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
from pipetrain.inference.export_weights import restoring_buffers
from pipetrain.toolkit import caller
from pipetrain.torch_utils import compat, modes, nested, rng

Example = Callable[[int], Any]
"""Gives the model's input for a batch of that many samples."""


class _FlatInputs(nn.Module):
    """Gives every model one calling convention for tracing: a flat list of tensors."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        super().__init__()
        self.model = model
        self._call = caller(model)
        self._structure = nested.map_tensors(lambda _: torch.empty(0), example)

    def forward(self, *tensors: Tensor) -> Any:
        given = list(tensors)
        output = self._call(nested.map_tensors(lambda _: given.pop(0), self._structure))
        # The file must load where the output's class cannot be imported.
        return vars(output) if is_dataclass(output) and not isinstance(output, Mapping) else output


def _write_safetensors(module: nn.Module, example: Example, path: Path, metadata: str) -> float:
    weights, header, extra_state = {}, {"format": "pt", "pipetrain": metadata}, {}
    for key, value in module.state_dict().items():
        if nested.is_sparse(value):
            entries = value.to_sparse_coo().coalesce()
            weights[f"{key}.indices"], weights[f"{key}.values"] = (
                entries.indices(),
                entries.values(),
            )
            weights[f"{key}.shape"] = torch.tensor(value.shape)
        elif not isinstance(value, Tensor):
            extra_state[key] = nested.map_tensors(Tensor.tolist, value)
        elif not is_lazy(value):
            # The format has no complex128.
            weights[key] = torch.view_as_real(value) if value.dtype == torch.complex128 else value
    if extra_state:
        header["extra_state"] = json.dumps(extra_state, default=str)
    copies = {key: value.clone().contiguous() for key, value in weights.items()}
    safetensors.torch.save_file(copies, path, metadata=header)
    # Equal weights give equal outputs, and need no input that the model accepts.
    stored = safetensors.torch.load_file(path)
    return _difference(weights, [stored[key] for key in weights])


def _write_program(module: nn.Module, example: Example, path: Path, metadata: str) -> float:
    traced_on, checked_on = example(2), example(3)
    with _explaining_errors(path):
        expected, _ = _output(module, checked_on)
        program = _traced(module, traced_on, checked_on)
        # Through memory, since torch's own writer aborts the process if the disk is full.
        torch.export.save(
            program, content := io.BytesIO(), extra_files={"pipetrain.json": metadata}
        )
        path.write_bytes(content.getbuffer())
        with path.open("rb") as file:
            loaded = torch.export.load(file).module()
        with rng.fork_rng(seed=0):
            return _difference(expected, loaded(*nested.tensors_in(checked_on)))


def _write_onnx(module: nn.Module, example: Example, path: Path, metadata: str) -> float:
    import onnxruntime

    traced_on, checked_on = example(2), example(3)
    with _explaining_errors(path):
        expected, is_random = _output(module, checked_on)
    if is_random:
        raise InputError(
            "the model draws random numbers in evaluation mode, and ONNX would draw others, so the "
            "file cannot be checked; export a .pt2, or draw only when self.training is true"
        )
    names = _names("input", checked_on)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with _explaining_errors(path):
        program = torch.onnx.export(
            _traced(module, traced_on, checked_on),
            input_names=names,
            output_names=_names("output", expected, taken=names),
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        program.model.metadata_props["pipetrain"] = metadata
        program.save(path)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        feed = dict(zip(names, map(Tensor.numpy, nested.tensors_in(checked_on)), strict=True))
        return _difference(expected, [torch.from_numpy(array) for array in session.run(None, feed)])


def _names(stem: str, value: Any, taken: Sequence[str] = ()) -> list[str]:
    """ONNX's names: `stem` for one tensor, the keys for a dict, and else `stem_0`, `stem_1`..."""
    count = len(nested.tensors_in(value))
    if count == 1:
        return [stem]
    if isinstance(value, Mapping) and all(
        isinstance(item, Tensor) and key not in taken for key, item in value.items()
    ):
        return list(map(str, value))
    return [f"{stem}_{number}" for number in range(count)]


def _output(module: nn.Module, inputs: Any) -> tuple[Any, bool]:
    """The output under seed 0, and whether it depends on torch's seed, as a VAE's does."""

    def seeded(seed: int, torch_seed: int) -> Any:
        with restoring_buffers(module), rng.fork_rng(seed=seed):
            torch.default_generator.manual_seed(torch_seed)
            return nested.map_tensors(Tensor.clone, caller(module)(inputs))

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
def _explaining_errors(path: Path) -> Iterator[None]:
    """Turns the many errors with which torch refuses to trace a model into one `InputError`."""
    try:
        # The warnings are about torch's internals.
        with warnings.catch_warnings(action="ignore"), compat.unchecked_distributions():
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
    """Traces for any batch size and, with integer inputs such as tokens, for any length."""
    tensors = tuple(nested.tensors_in(example))
    dynamic = tuple(
        {
            axis: torch.export.Dim.AUTO
            for axis, (size, other_size) in enumerate(
                zip(tensor.shape, other_tensor.shape, strict=True)
            )
            if axis == 0 or size != other_size or not tensor.is_floating_point()
        }
        for tensor, other_tensor in zip(tensors, nested.tensors_in(other), strict=True)
    )
    plain = modes.copy_model(module).to(memory_format=torch.contiguous_format)
    return torch.export.export(
        _FlatInputs(plain, example).eval(), tensors, dynamic_shapes=(dynamic,)
    )


def _difference(expected: Any, actual: Any) -> float:
    pairs = zip(nested.tensors_in(expected), nested.tensors_in(actual), strict=True)
    return float(
        torch.tensor([0, *(_relative_error(*pair) for pair in pairs if pair[0].numel())]).max()
    )


def _relative_error(expected: Tensor, actual: Tensor) -> float:
    """The largest difference, relative to the largest finite value."""
    dtype = torch.promote_types(expected.dtype, torch.float64)
    expected, actual = expected.to_dense().to(dtype), actual.to_dense().to(dtype)
    gap = torch.where(expected == actual, 0, expected - actual).abs().max()
    return float(gap / expected.abs().nan_to_num(posinf=0).max().clamp(min=1e-6))


WRITERS = {".safetensors": _write_safetensors, ".onnx": _write_onnx, ".pt2": _write_program}
