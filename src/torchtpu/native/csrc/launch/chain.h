// Launches a list of programs as if it were one, with no Python between them.
#pragma once

#include "python.h"

namespace torchtpu {

// native/protocol.py describes `Link`. The registers hold the arguments, the constants, and then results.
class Chain {
 public:
  Chain(py::list links, py::list constants, std::vector<size_t> results);

  struct Results {
    py::list buffers;
  };
  // Needs the GIL.
  Results execute(py::list arguments) const;

 private:
  struct Link {
    PyRef execute, handlers;
    std::vector<size_t> inputs, finished;
  };

  std::vector<Link> links_;
  PyRef constants_;
  std::vector<size_t> results_;
};

}  // namespace torchtpu
