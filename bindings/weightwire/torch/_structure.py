"""Notices when a module's children, parameters or buffers are replaced, added or removed."""

import torch

from weightwire import _core


def watch_structure(root: torch.nn.Module) -> _core.TableWatch:
    """A tensor that takes another's place is left to `Holdings`, which sees that it has moved."""
    watch = _core.TableWatch()
    for module in root.modules():
        for table in (module._modules, module._parameters, module._buffers):
            watch.watch_size(table)
            for key, value in table.items():
                if value is None or table is module._modules:
                    watch.watch_value(table, key)
    return watch
