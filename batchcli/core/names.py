"""Gives every column a name of its own."""

from collections import Counter
from collections.abc import Sequence

from batchcli.core.messages import quoted


def positional_name(position: int) -> str:
    return f"column_{position}"


def unique_names(written: Sequence[str]) -> tuple[list[str], str | None]:
    """The names to use, and a note if a repeated one had to change."""
    taken = set(written)
    seen: Counter[str] = Counter()
    names, renamed = [], []
    for position, original in enumerate(written):
        base = name = original if original.strip() else positional_name(position)
        if seen[base] or (base != original and base in taken):
            seen[base] = max(seen[base], 1)
            while (name := f"{base}_{seen[base]}") in taken:
                seen[base] += 1
            renamed.append(f"{quoted(base)} as {quoted(name)}")
        seen[base] += 1
        taken.add(name)
        names.append(name)
    if not renamed:
        return names, None
    more = f" and {len(renamed) - 3:,} more" if len(renamed) > 3 else ""
    return names, f"column names are repeated; reading the later {', '.join(renamed[:3])}{more}"
