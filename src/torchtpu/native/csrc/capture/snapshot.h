// Tells at little cost whether Python containers still hold the same objects. It needs the GIL.
#pragma once

#include "python.h"

namespace torchtpu {

// It borrows all its references, so its owner must keep the containers and the values alive.
class Snapshot {
 public:
  // Each place is a dict, list or cell, with a key and its value.
  Snapshot(const py::list& places, const py::list& sized);

  // It may also be false after a dict has only been rebuilt.
  bool is_unchanged() const;

 private:
  struct Item {
    PyObject *container, *key, *value;
    // In a dict, where its iteration gives the key. Hashing a tensor would call Python.
    Py_ssize_t position;

    bool is_unchanged() const;
  };

  std::vector<Item> items_;
  std::vector<std::pair<PyObject*, Py_ssize_t>> lengths_;
};

}  // namespace torchtpu
