#include "capture/snapshot.h"

namespace torchtpu {

Snapshot::Snapshot(const py::list& places, const py::list& sized) {
  std::unordered_map<PyObject*, std::unordered_map<PyObject*, Py_ssize_t>> positions;
  for (py::handle place : places) {
    const auto [container, key, value] = place.cast<std::tuple<py::handle, py::handle, py::handle>>();
    Py_ssize_t position = PyList_Check(container.ptr()) ? key.cast<Py_ssize_t>() : 0;
    if (PyDict_Check(container.ptr())) {
      const auto [of_keys, is_new] = positions.try_emplace(container.ptr());
      PyObject* each;
      for (Py_ssize_t next = 0; is_new && PyDict_Next(container.ptr(), &next, &each, nullptr); position = next) {
        of_keys->second[each] = position;
      }
      position = of_keys->second[key.ptr()];
    }
    items_.push_back({container.ptr(), key.ptr(), value.ptr(), position});
  }
  for (py::handle container : sized) lengths_.emplace_back(container.ptr(), py::len(container));
}

bool Snapshot::Item::is_unchanged() const {
  if (PyCell_Check(container)) return PyCell_GET(container) == value;
  if (PyList_Check(container)) return position < PyList_GET_SIZE(container) && PyList_GET_ITEM(container, position) == value;
  Py_ssize_t next = position;
  PyObject *its_key, *its_value;
  return PyDict_Next(container, &next, &its_key, &its_value) && its_key == key && its_value == value;
}

bool Snapshot::is_unchanged() const {
  return std::ranges::all_of(lengths_, [](const auto& sized) { return PyObject_Length(sized.first) == sized.second; }) &&
         std::ranges::all_of(items_, &Item::is_unchanged);
}

}  // namespace torchtpu
