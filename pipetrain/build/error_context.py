"""Names the component behind an error, and where the pipeline has it."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from pipetrain.api.errors import InputError
from pipetrain.data.samples import IndexedSplit
from pipetrain.pipeline.plan import Component, Plan


def describe_component(plan: Plan, component: Component) -> str:
    """`"acme.wide" (acme-pipetrain 1.0)`, with the distribution if it is a third party's."""
    origin = plan.plugins.get(component.use.partition(".")[0], "pipetrain ")
    return f'"{component.use}"' + ("" if origin.startswith("pipetrain ") else f" ({origin})")


@contextmanager
def error_context(plan: Plan, component: Component) -> Iterator[None]:
    """Attributes whatever this block raises to `component`."""
    try:
        yield
    except InputError as error:
        option = error.option
        key = component.key if option is None else f"{component.key}.{option}"
        if option is not None and option.partition(".")[0] in ("loader", "split"):
            key = option
        raise InputError(f"{plan.locate(key)}: {error}") from error
    except Exception as error:
        # A model's factory may be the first to have the data read through.
        frames = traceback.walk_tb(error.__traceback__)
        reading = any(frame.f_code is IndexedSplit.read.__code__ for frame, _ in frames)
        error.add_note(raised_in(plan, plan.data if reading else component))
        explain_devices(error)
        raise


def explain_devices(error: BaseException) -> None:
    if "to be on the same device" in str(error):
        error.add_note(
            "The batch is on the GPU. Move your own tensors to it with .to(tensor.device), or set "
            'run.device = "cpu".'
        )


def raised_in(plan: Plan, component: Component) -> str:
    return f"Raised in {describe_component(plan, component)}, at {plan.locate(component.key)}"
