#include "capture/snapshot.h"

namespace torchtpu {
namespace {

// That of the dict or the list itself, whatever a subclass says.
Py_ssize_t stored_length(PyObject* container) { return PyDict_Check(container) ? PyDict_GET_SIZE(container) : PyList_GET_SIZE(container); }

// 0 if there is none. From Python 3.13 on, not every write to an object's dict gives a new one.
uint64_t version_of_dict(PyObject* container) {
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  if (PyDict_Check(container)) return reinterpret_cast<PyDictObject*>(container)->ma_version_tag;
#pragma GCC diagnostic pop
#endif
  return 0;
}

using Positions = std::unordered_map<PyObject*, Py_ssize_t>;

Positions positions_of_keys(PyObject* dict) {
  Positions positions;
  PyObject* key;
  for (Py_ssize_t next = 0, position = 0; PyDict_Next(dict, &next, &key, nullptr); position = next) positions[key] = position;
  return positions;
}

// The dict's own key may only be equal to this one.
Positions::const_iterator find_key(const Positions& positions, py::handle key) {
  if (const auto found = positions.find(key.ptr()); found != positions.end()) return found;
  return std::ranges::find_if(positions, [&](const auto& entry) {
    return Py_TYPE(entry.first) == Py_TYPE(key.ptr()) && key.equal(py::handle(entry.first));
  });
}

}  // namespace

Snapshot::Snapshot(const py::list& items, const py::list& absent, const py::list& attributes, const py::list& sized,
                   const py::list& typed) {
  using Triple = std::tuple<py::handle, py::handle, py::handle>;
  std::unordered_map<PyObject*, size_t> numbers;
  const auto contents_of = [&](py::handle container) -> Contents& {
    const auto [found, is_new] = numbers.try_emplace(container.ptr(), contents_.size());
    if (is_new) containers_.emplace_back(container.ptr(), 0), contents_.emplace_back();
    return contents_[found->second];
  };
  std::unordered_map<PyObject*, Positions> positions;
  for (py::handle place : items) {
    const auto [container, key, value] = place.cast<Triple>();
    Item item{key.ptr(), value.ptr(), PyList_Check(container.ptr()) ? key.cast<Py_ssize_t>() : 0};
    if (PyDict_Check(container.ptr())) {
      const auto [of_keys, is_new] = positions.try_emplace(container.ptr());
      if (is_new) of_keys->second = positions_of_keys(container.ptr());
      if (const auto own = find_key(of_keys->second, key); own != of_keys->second.end()) {
        item.key = own_keys_.emplace_back(py::reinterpret_borrow<py::object>(own->first)).ptr();
        item.position = own->second;
      }
    }
    contents_of(container).items.push_back(item);
  }
  for (py::handle place : absent) contents_of(PyTuple_GetItem(place.ptr(), 0)).absent.push_back(PyTuple_GetItem(place.ptr(), 1));
  for (py::handle container : sized) contents_of(container).length = stored_length(container.ptr());
  for (py::handle place : attributes) {
    const auto [owner, name, value] = place.cast<Triple>();
    attributes_.push_back({owner.ptr(), name.ptr(), value.ptr()});
  }
  for (py::handle object : typed) types_.emplace_back(object.ptr(), Py_TYPE(object.ptr()));
}

bool Snapshot::Contents::are_in(PyObject* container) const {
  const auto is_held = [&](const Item& item) {
    if (PyCell_Check(container)) return PyCell_GET(container) == item.value;
    if (PyList_Check(container)) return item.position < PyList_GET_SIZE(container) && PyList_GET_ITEM(container, item.position) == item.value;
    Py_ssize_t next = item.position;
    PyObject *key, *value;
    return PyDict_Next(container, &next, &key, &value) && key == item.key && value == item.value;
  };
  return (!length || stored_length(container) == *length) && std::ranges::all_of(items, is_held) &&
         std::ranges::none_of(absent, [&](PyObject* key) { return PyDict_GetItem(container, key) != nullptr; });
}

bool Snapshot::Attribute::is_unchanged() const {
  const auto found = py::reinterpret_steal<py::object>(PyObject_GenericGetAttr(owner, name));
  if (!found) PyErr_Clear();
  return found.ptr() == value;
}

bool Snapshot::is_unchanged() {
  for (size_t i = 0; i < containers_.size(); ++i) {
    auto& [container, compared] = containers_[i];
    const uint64_t version = version_of_dict(container);
    if (version != 0 && version == compared) continue;
    if (!contents_[i].are_in(container)) return false;
    compared = version;
  }
  return std::ranges::all_of(types_, [](const auto& typed) { return Py_TYPE(typed.first) == typed.second; }) &&
         std::ranges::all_of(attributes_, &Attribute::is_unchanged);
}

}  // namespace torchtpu
