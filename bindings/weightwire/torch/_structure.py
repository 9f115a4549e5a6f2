"""Notices when a module's children, parameters or buffers are replaced, added or removed."""

import torch

from weightwire import _core


def watch_structure(root: torch.nn.Module) -> _core.TableWatch:
    """A tensor that takes another's place is left to `Holdings`, which sees that it has moved."""
    watch = _core.TableWatch()
    for module in root.modules():
        watch.watch(module._modules, True)
        watch.watch(module._parameters, False)
        watch.watch(module._buffers, False)
    return watch
