#pragma once

#include <pybind11/pybind11.h>

namespace weightwire::python {

/// Adds `TableWatch`, which tells whether a torch module's tables of children, parameters and
/// buffers have changed. It runs before each publish, over three tables for each module, which
/// Python itself would take several times as long to read.
void bind_table_watch(pybind11::module_& core);

}  // namespace weightwire::python
