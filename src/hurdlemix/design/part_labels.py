"""The names and order of a model's parts in summaries, plots and messages."""

from hurdlemix.design.types import Spec


def get_part_label(spec: Spec, part: str) -> str:
    """Return the name of `part` in prose: the count part of a continuous family is the amount part."""
    return "amount" if part == "count" and not spec.distribution.family.discrete else part


def list_display_parts(spec: Spec) -> list[str]:
    """Return the parts of `spec`, with the occurrence part first."""
    return sorted(spec.parts, key=lambda part: part != "occurrence")
