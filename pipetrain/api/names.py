"""Option types for strings that name another table of the pipeline, so that `check` tests them."""

from dataclasses import dataclass
from typing import Annotated, Any

from pipetrain.api.errors import suggest


@dataclass(frozen=True)
class _NameIn:
    """Marks an option as the name of one of a section's tables."""

    section: str

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.with_info_after_validator_function(self._check, handler(source))

    def _check(self, name: str, info: Any) -> str:
        known = info.context[self.section]
        if name not in known:
            raise ValueError(f"there is no [{self.section}.{name}]; {suggest(name, known)}")
        return name


ModelName = Annotated[str, _NameIn("models")]
LossName = Annotated[str, _NameIn("losses")]
OptimizerName = Annotated[str, _NameIn("optimizers")]
