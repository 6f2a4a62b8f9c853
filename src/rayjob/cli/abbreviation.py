"""Shortens the cells of a table's column, and retains the parts in which they differ."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import groupby

_ELLIPSIS = "…"
_PART_PATTERN = re.compile(r"(?:-\S+ (?!-))?[^ /,]+[ /,]*|[ /,]+")
"""Matches an option with its value, a word, or an item of a path or a list."""


def abbreviate_texts(texts: Sequence[str], width: int) -> list[str]:
    """Limit each text to `width` characters, by omitting the parts that most of `texts` have."""
    if all(len(text) <= width for text in texts):
        return list(texts)
    parts_by_text = {text: _PART_PATTERN.findall(text) for text in texts}
    part_counts = Counter(part for parts in parts_by_text.values() for part in parts)
    # These counts break ties, as between `1 2 ` and `2 1 `.
    indexed_counts = Counter(item for parts in parts_by_text.values() for item in enumerate(parts))

    abbreviations = {}
    for text, parts in parts_by_text.items():
        ranks = [(part_counts[part], indexed_counts[i, part]) for i, part in enumerate(parts)]
        if len(text) > width:
            rarest_first = sorted(range(len(parts)), key=ranks.__getitem__)
            abbreviations[text] = _select_parts(parts, rarest_first, width)
    return [abbreviations.get(text, text) for text in texts]


def _select_parts(parts: Sequence[str], indexes: Sequence[int], width: int) -> str:
    """Join as many `parts` as fit in `width`, selected in the order of `indexes`."""
    result = _ELLIPSIS + parts[indexes[0]].rstrip()[1 - width :]
    for count in range(1, len(indexes)):
        candidate = _join_parts(parts, set(indexes[:count]))
        if len(candidate) > width:
            break
        result = candidate
    return result


def _join_parts(parts: Sequence[str], indexes: Collection[int]) -> str:
    """Join the `parts` at `indexes`, with an ellipsis for each run of the others."""
    pieces = []
    for is_selected, run in groupby(range(len(parts)), indexes.__contains__):
        text = "".join(parts[index] for index in run)
        pieces.append(text if is_selected else _ELLIPSIS + text[len(text.rstrip(" /,")) :][:1])
    return "".join(pieces).rstrip()
