#include "table_watch.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace weightwire::python {
namespace {

namespace py = pybind11;

// It changes with every write to the dict. Python 3.14 has none, so there it is new at each call.
std::uint64_t version_of([[maybe_unused]] const py::dict& table) {
#if PY_VERSION_HEX < 0x030e0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return reinterpret_cast<const PyDictObject*>(table.ptr())->ma_version_tag;
#pragma GCC diagnostic pop
#else
  static std::uint64_t calls = 0;
  return ++calls;
#endif
}

class TableWatch {
 public:
  /// With `by_identity` each value must stay the same object, and otherwise each None.
  void watch(const py::dict& table, bool by_identity) {
    tables_.push_back({table, version_of(table)});
    Contents& contents = contents_.emplace_back();
    for (const auto& [key, value] : table) {
      const bool stays = by_identity || value.is_none();
      contents.emplace_back(py::reinterpret_borrow<py::object>(key),
                            stays ? py::reinterpret_borrow<py::object>(value) : py::object());
    }
  }

  [[nodiscard]] bool has_changed() {
    // The time goes to one cache miss for each table.
    constexpr std::size_t kAhead = 16;
    for (std::size_t i = 0; i < tables_.size(); ++i) {
      if (i + kAhead < tables_.size()) __builtin_prefetch(tables_[i + kAhead].dict.ptr() + 1);
      const std::uint64_t version = version_of(tables_[i].dict);
      if (version == tables_[i].version) continue;
      // FSDP writes to its modules' tables at every step, and leaves them as they were.
      if (!holds(tables_[i].dict, contents_[i])) return true;
      tables_[i].version = version;
    }
    return false;
  }

 private:
  struct Table {
    py::dict dict;
    std::uint64_t version = 0;
  };
  /// Keys and their values, which are null where any but None will do. They are held, so that no
  /// other object can take their addresses.
  using Contents = std::vector<std::pair<py::object, py::object>>;

  static bool holds(const py::dict& table, const Contents& contents) {
    return table.size() == contents.size() && std::ranges::all_of(contents, [&](const auto& item) {
             const PyObject* now = PyDict_GetItem(table.ptr(), item.first.ptr());
             return item.second ? now == item.second.ptr() : now != nullptr && now != Py_None;
           });
  }

  std::vector<Table> tables_;
  std::vector<Contents> contents_;
};

}  // namespace

void bind_table_watch(py::module_& core) {
  py::class_<TableWatch>(core, "TableWatch")
      .def(py::init<>())
      .def("watch", &TableWatch::watch)
      .def("has_changed", &TableWatch::has_changed);
}

}  // namespace weightwire::python
