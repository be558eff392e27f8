// Tells at little cost whether Python's objects still hold the same objects. It needs the GIL.
#pragma once

#include "python.h"

namespace torchtpu {

// It borrows its references, so its owner must keep the objects alive. native/core.pyi describes the lists.
class Snapshot {
 public:
  Snapshot(const py::list& items, const py::list& absent, const py::list& attributes, const py::list& sized,
           const py::list& typed);

  // It may also be false after a dict has only been rebuilt.
  bool is_unchanged();

 private:
  struct Item {
    PyObject *key, *value;
    // In a dict, where its iteration gives the key. Hashing a tensor would call Python.
    Py_ssize_t position;
  };
  // What a dict, a list or a cell must hold.
  struct Contents {
    bool are_in(PyObject* container) const;

    std::vector<Item> items;
    std::vector<PyObject*> absent;
    std::optional<Py_ssize_t> length;
  };
  struct Attribute {
    bool is_unchanged() const;

    PyObject *owner, *name, *value;
  };

  // Side by side. A dict that has the version at which it was last compared need not be again.
  std::vector<std::pair<PyObject*, uint64_t>> containers_;
  std::vector<Contents> contents_;
  std::vector<Attribute> attributes_;
  std::vector<std::pair<PyObject*, PyTypeObject*>> types_;
  std::vector<py::object> own_keys_;
};

}  // namespace torchtpu
