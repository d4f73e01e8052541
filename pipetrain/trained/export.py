"""Writes a trained model for use elsewhere, and checks the file against the model itself."""

import copy
import json
import logging
import tempfile
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from pipetrain.api.errors import InputError, RunFailed, choices
from pipetrain.builtin.core.supervised import caller
from pipetrain.trained.models import PREPROCESS_KEY, Trained
from pipetrain.training import nested

# Another runtime adds in another order, so its outputs may differ by rounding.
_TOLERANCE = 1e-3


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
        return self._call(nested.map_tensors(lambda _: given.pop(0), self._form))


def export(trained: Trained, out: Path, model: str | None) -> dict[str, Any]:
    """The suffix of `out` chooses the format. A file that fails the check is not kept."""
    writer = _WRITERS.get(out.suffix.lower())
    if writer is None:
        raise InputError(f"{out}: the name's ending chooses the format; {choices(_WRITERS)}")
    if writer is _write_onnx and not all(map(find_spec, ("onnxscript", "onnxruntime"))):
        raise InputError("ONNX needs more packages: pip install onnx onnxscript onnxruntime")
    module = trained.module(model).cpu()
    about = {
        "step": trained.saved["step"],
        "input_shape": trained.saved["data"]["input_shape"],
        "classes": trained.saved["data"].get("classes"),
        "preprocess": nested.map_tensors(
            Tensor.tolist, trained.saved["components"].get(PREPROCESS_KEY)
        ),
    }
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch, torch.no_grad():
        draft = Path(scratch, out.name)
        difference = writer(
            module, lambda size: _example(trained, module, size), draft, json.dumps(about)
        )
        if not difference <= _TOLERANCE:
            raise RunFailed(
                f"the exported model differs from the trained one by {difference:.3g} of its "
                f"largest output, so {out} was not written"
            )
        for file in Path(scratch).iterdir():  # Past 2 GB, ONNX keeps its weights in a second file.
            file.replace(out.with_name(file.name))
    return {"path": out, "difference": difference, **about}


def _example(trained: Trained, module: nn.Module, size: int) -> Any:
    """Noise will do for a plain float input. Any other needs real samples."""
    run, info = trained.run, trained.run.view.data
    # A model that the data does not feed, such as a generator, states its own.
    if hasattr(module, "example_input"):
        return module.example_input(size)  # type: ignore[operator]
    if info.input_shape is not None and info.input_dtype == "float32":
        return torch.randn(size, *info.input_shape, generator=torch.Generator().manual_seed(size))
    if not hasattr(run, "feeds"):
        run.build_data()
    batch = run.feeds["train"].first_batch()
    return nested.map_tensors(Tensor.cpu, nested.cut(batch.input, slice(size), batch.size))


def _write_safetensors(
    module: nn.Module, example: Callable[[int], Any], path: Path, about: str
) -> float:
    weights = {key: each.clone().contiguous() for key, each in module.state_dict().items()}
    safetensors.torch.save_file(weights, path, metadata={"format": "pt", "pipetrain": about})
    # Equal weights give equal outputs, and need no input that the model accepts.
    stored = safetensors.torch.load_file(path)
    return _difference(module.state_dict(), [stored[key] for key in weights])


def _write_program(
    module: nn.Module, example: Callable[[int], Any], path: Path, about: str
) -> float:
    torch.export.save(_traced(module, example(2)), path, extra_files={"pipetrain.json": about})
    tensors = nested.tensors_in(fresh := example(3))
    return _difference(
        _Positional(module, fresh)(*tensors), torch.export.load(path).module()(*tensors)
    )


def _write_onnx(module: nn.Module, example: Callable[[int], Any], path: Path, about: str) -> float:
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about torch's own insides.
        program = torch.onnx.export(_traced(module, example(2)), dynamo=True, verbose=False)
    assert program is not None
    program.model.metadata_props["pipetrain"] = about
    program.save(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    tensors = nested.tensors_in(fresh := example(3))
    feed = {
        port.name: each.numpy() for port, each in zip(session.get_inputs(), tensors, strict=True)
    }
    outputs = [torch.from_numpy(each) for each in session.run(None, feed)]
    return _difference(_Positional(module, fresh)(*tensors), outputs)


def _traced(module: nn.Module, example: Any) -> torch.export.ExportedProgram:
    """Any batch size, and for integer inputs such as tokens, any length that the model allows."""
    tensors = tuple(nested.tensors_in(example))
    free = torch.export.Dim.AUTO
    dynamic = tuple(
        {0: free} if each.is_floating_point() else dict.fromkeys(range(each.ndim), free)
        for each in tensors
    )
    plain = copy.deepcopy(module).to(memory_format=torch.contiguous_format)
    return torch.export.export(
        _Positional(plain, example).eval(), tensors, dynamic_shapes=(dynamic,)
    )


def _difference(expected: Any, found: Any) -> float:
    pairs = zip(nested.tensors_in(expected), nested.tensors_in(found), strict=True)
    gaps = [
        torch.where(a == b, 0, a.double() - b.double()).abs().max()
        / a.double().abs().max().clamp(min=1e-6)
        for a, b in pairs
        if a.numel()
    ]
    return float(torch.stack(gaps).max())


_WRITERS = {".safetensors": _write_safetensors, ".onnx": _write_onnx, ".pt2": _write_program}
