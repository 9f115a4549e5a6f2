#include "table_watch.h"

#include <algorithm>
#include <vector>

namespace weightwire::python {
namespace {

namespace py = pybind11;

class TableWatch {
 public:
  void watch_size(const py::dict& table) { sizes_.push_back({table, PyDict_Size(table.ptr())}); }

  void watch_value(const py::dict& table, const py::str& key) {
    values_.push_back({table, key, table[key]});
  }

  [[nodiscard]] bool has_changed() const {
    const auto resized = [](const Size& each) {
      return PyDict_Size(each.table.ptr()) != each.size;
    };
    const auto replaced = [](const Value& each) {
      return PyDict_GetItem(each.table.ptr(), each.key.ptr()) != each.value.ptr();
    };
    return std::ranges::any_of(sizes_, resized) || std::ranges::any_of(values_, replaced);
  }

 private:
  struct Size {
    py::object table;
    Py_ssize_t size;
  };
  /// It holds the value, so that no other object can take its address.
  struct Value {
    py::object table;
    py::object key;
    py::object value;
  };

  std::vector<Size> sizes_;
  std::vector<Value> values_;
};

}  // namespace

void bind_table_watch(py::module_& core) {
  py::class_<TableWatch>(core, "TableWatch")
      .def(py::init<>())
      .def("watch_size", &TableWatch::watch_size)
      .def("watch_value", &TableWatch::watch_value)
      .def("has_changed", &TableWatch::has_changed);
}

}  // namespace weightwire::python
