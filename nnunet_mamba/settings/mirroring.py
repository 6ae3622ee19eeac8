"""Finds labels that a mirror would swap."""

import re
from collections.abc import Iterable

_SIDES = {"left": "left", "lt": "left", "l": "left", "right": "right", "rt": "right", "r": "right"}
# The heart's chambers differ in shape, so a mirrored heart is still unambiguous. The brain's ventricles are a pair.
_CHAMBER = re.compile(r"(heart|cardiac)?(v|a|ventric(le|ular)|atri(um|al))(c|cavity|blood|bloodpool|myo|myocardium)?")


def left_right_pairs(labels: Iterable[str]) -> list[tuple[str, str]]:
    """Pairs such as ("left kidney", "right kidney"), ("Kidney_L", "Kidney_R") or ("LAG", "RAG")."""
    sided = {reading: name for name in labels for reading in _readings(name)}
    pairs = (
        (name, sided["right", organ])
        for (side, organ), name in sided.items()
        if side == "left" and ("right", organ) in sided and not _CHAMBER.fullmatch(organ)
    )
    return list(dict.fromkeys(pairs))


def _readings(name: str) -> list[tuple[str, str]]:
    """Each way to read the name as a side and an organ."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", name).lower())
    sides = [index for index, word in enumerate(words) if word in _SIDES]
    if sides:
        return [(_SIDES[words[index]], "".join(words[:index] + words[index + 1 :])) for index in sides]
    joined = "".join(words)
    match = re.fullmatch(r"(?P<organ>.+)(?P<side>left|right)", joined)
    match = match or re.fullmatch(r"(?P<side>left|right|l|r)(?P<organ>.+)", joined)
    return [(_SIDES[match["side"]], match["organ"])] if match else []
