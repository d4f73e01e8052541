"""A checked pipeline: what to build, with every option typed and every default filled in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from pipetrain.api.span import Span
from pipetrain.pipeline.local_code import LocalCode
from pipetrain.pipeline.settings import LoaderSettings, RunSettings, SplitSettings

SECTIONS = ("models", "losses", "optimizers", "schedules", "metrics", "reporters", "savers")


class Ref(NamedTuple):
    """`{ ref = "models.gen" }`."""

    section: str
    name: str


@dataclass(frozen=True, eq=False)
class Component:
    """A table with a `use`: the factory to call, and what to call it with."""

    key: str
    """The table's dotted key, in plural form: `models.main`, `data`, `loader.augment.0`."""
    use: str
    factory: Callable[..., Any]
    """Takes any argument from the host by position, and `options` and `injected` by name."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Typed values, with `Component` and `Ref` inside them at any depth."""
    injected: Mapping[str, type] = field(default_factory=dict)
    """The parameters annotated `DataInfo` or `RunView`."""
    gets_host_arg: bool = False
    """The host fills the first parameter: an optimizer's parameters, or a schedule's optimizer."""
    is_plain_function: bool = False
    """`factory` is itself the component, a plain function that gets its options at each call."""
    live: bool = False
    """`factory` returns an object that the caller of `train` supplied."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Keys of the table that are for the host: `params`, `groups`, `optimizer`, `every`."""
    implicit: bool = False
    """Whether the table is a default that the pipeline does not mention."""

    @property
    def section(self) -> str:
        """The top-level table that holds the component: `models`, `data`, `loader`."""
        return self.key.partition(".")[0]

    @property
    def name(self) -> str:
        return self.key.partition(".")[2]

    @property
    def label(self) -> str:
        """For messages: `models.main ("mlp")`."""
        return f'{self.key} ("{self.use}")'


def nested_parts(value: Any) -> Iterator[Component | Ref]:
    """Each component and ref in an option's value, also inside those components' own options."""
    if isinstance(value, Component | Ref):
        yield value
    if isinstance(value, Component):
        value = value.options
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from nested_parts(item)


@dataclass(frozen=True)
class Plan:
    """A whole pipeline, checked and not yet built."""

    name: str
    """The file's stem, or "pipeline" for a dict."""
    folder: Path
    """The file's folder, or the working directory for a dict."""
    run: RunSettings
    split: SplitSettings
    loader: LoaderSettings
    data: Component
    task: Component
    step: Component
    sections: Mapping[str, Mapping[str, Component]]
    """Each of SECTIONS, in the order written."""
    resolved: Mapping[str, Any]
    """The same in TOML values: plural, defaults filled in, paths absolute, code in `code/`."""
    defaults: Mapping[str, Any]
    """The default of each setting and option, as a TOML value under its dotted key."""
    code: LocalCode
    """The local source files, of which `resolved` expects copies."""
    plugins: Mapping[str, str]
    """The distribution and version of each namespace used."""
    live: Mapping[str, Any]
    """Live objects by key, in the form that `overrides` takes."""
    locate: Callable[[str], str]
    """`file:line: key as written` for a dotted plural key, or for its nearest written parent."""
    stated_loader: frozenset[str] = frozenset()
    """The keys of [loader] that are written, and do not just have their defaults."""
    spans: Sequence[Span] = ()
    """Every span among the settings and options."""
    limit_samples: int | None = None
    """In a dry run or a verification, the most samples to use of each split."""
    prepare_data: Callable[..., Any] | None = None
    """Replaces `prepare_data` of build/data.py, so that a sweep can share and check the data."""

    @property
    def data_parts(self) -> list[Component | Ref]:
        """The components that make the samples and batches, with those nested in their options."""
        return list(nested_parts([self.data, self.loader.collate, self.loader.adapter]))

    def with_sections(self, **sections: Mapping[str, Component]) -> "Plan":
        return replace(self, sections={**self.sections, **sections})
