from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """Part of what `show --json` prints, so the field names and the kinds are public."""

    kind: str
    title: str
    evidence: str
    advice: str
    step: int | None = None
