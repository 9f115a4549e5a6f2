"""TRL has no interface for weight transfer, so the trainers override private parts of it."""

import inspect
from collections.abc import Iterable
from typing import Any

import trl

from weightwire import UsageError

TESTED_RELEASES = "1.20 and 1.21"


def require_hooks(hooks: Iterable[tuple[Any, str, Any]]) -> None:
    """Each is an owner, the name of its attribute, and the class that must use that name.

    An override that TRL no longer calls would leave the server on old weights.
    """
    gone = [
        f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
        for owner, name, user in hooks
        if not hasattr(owner, name) or not _mentions(user, name)
    ]
    if gone:
        raise UsageError(
            f"TRL {trl.__version__} no longer has or uses {', '.join(gone)}, which weightwire "
            f"needs; it has run with TRL {TESTED_RELEASES}"
        )


def _mentions(user: type, name: str) -> bool:
    methods = (inspect.unwrap(each) for each in vars(user).values() if inspect.isfunction(each))
    return any(name in method.__code__.co_names for method in methods)
