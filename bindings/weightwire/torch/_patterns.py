"""The options that pick tensors by name, and that rename them."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping

Rename = Mapping[str, str] | Callable[[str], str]


class Patterns:
    """Shell-style patterns that remember which of them have matched."""

    def __init__(self, option: str, patterns: Iterable[str]) -> None:
        self._option = option
        self._patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        self.used: set[str] = set()

    def matching(self, *names: str) -> list[str]:
        found = [p for p in self._patterns if any(fnmatch.fnmatchcase(n, p) for n in names)]
        self.used.update(found)
        return found

    def idle(self, used_anywhere: Iterable[set[str]]) -> list[str]:
        used = set().union(*used_anywhere)
        return [
            f"{self._option} has {p!r}, which matches nothing"
            for p in self._patterns
            if p not in used
        ]


def renamed(name: str, rename: Rename | None) -> str:
    if callable(rename):
        return rename(name)
    for pattern, replacement in (rename or {}).items():
        name = re.sub(pattern, replacement, name)
    return name
