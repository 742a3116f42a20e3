"""Column lookup by name."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Sequence

from pft3a_fast.tables import cells


def find_columns(expected_names: Iterable[str], actual_names: Sequence[str], required: bool = True) -> dict[str, int]:
    """Map each expected name to its index in `actual_names`.

    Letter case, whitespace, "_" and "-" are significant only where they distinguish two columns.
    """
    names = dict.fromkeys(expected_names)
    exact_matches: dict[str, list[int]] = defaultdict(list)
    loose_matches: dict[str, list[int]] = defaultdict(list)
    for index, name in enumerate(actual_names):
        if name in names:
            exact_matches[name].append(index)
        else:
            loose_matches[fold_name(name)].append(index)
    indices = {}
    for name in names:
        matches = exact_matches.get(name) or loose_matches.pop(fold_name(name), [])
        if len(matches) > 1:
            raise ValueError(f"the table has {len(matches)} columns named {name!r}; rename or remove all but one")
        if matches:
            indices[name] = matches[0]
    missing_names = [name for name in names if name not in indices]
    if missing_names and required:
        unmatched_names = [name for index, name in enumerate(actual_names) if index not in indices.values()]
        suggestions = difflib.get_close_matches(missing_names[0], unmatched_names, n=1, cutoff=0.75)
        hint = f"Is {suggestions[0]!r} meant?" if suggestions else f"Its columns are {format_names(actual_names)}"
        raise ValueError(f"the table has no column {format_names(missing_names)}. {hint}")
    return indices


def fold_name(name: str) -> str:
    return cells.fold_text(name.replace("_", " ").replace("-", " "))


def format_names(names: Sequence[object], limit: int = 12) -> str:
    """Join the first `limit` names for a message."""
    text = ", ".join(repr(name)[:80] for name in names[:limit])
    return text if len(names) <= limit else f"{text} and {len(names) - limit} more"
