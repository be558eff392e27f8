// What Python's planner decided for one op signature; see native/protocol.py for the fields.
#pragma once

#include "device/storage.h"

namespace torchtpu {

// How a tensor lies in its buffer. Views that differ only in `starts` share a digest.
struct View {
  explicit View(py::handle object);

  PyRef object;
  int64_t digest;
  std::vector<uint32_t> starts;
};

struct Formula {
  explicit Formula(py::handle object);

  struct Instruction {
    Operation operation;
    int64_t first, second;
  };
  std::vector<Instruction> code;
  std::vector<int> results;
};

struct Plan {
  explicit Plan(py::handle object);

  struct Geometry {
    c10::ScalarType dtype;
    std::vector<int64_t> sizes, strides;
  };
  // Tensors are numbered: device arguments first, then the tensors that the op creates.
  struct Output {
    int tensor;
    BufferType type;
    int overwritten_input;
    size_t nbytes = type.bytes_on_device();
  };
  // Whether a program can choose between the output and what the cell holds.
  bool can_guard(const Output& output, const Cell& cell) const;

  struct Number {
    c10::ScalarType packed_as;
    double lowest, highest;
    bool may_be_non_finite;
  };
  // A tensor's number, or -1 for the constant.
  struct Leaf {
    int tensor;
    c10::IValue constant;
  };
  struct Return {
    bool is_list;
    std::vector<Leaf> leaves;
  };

  PlanKind kind;
  // Set if it serves a bucket of sizes.
  std::shared_ptr<const Formula> formula;
  // Of a Pad.
  std::vector<std::pair<int, std::vector<int64_t>>> bounds;
  // Of a Redirect.
  PyRef kernel;
  // Of a Split.
  std::vector<std::vector<size_t>> pieces;
  // Of a Resize.
  std::vector<std::pair<int, Geometry>> resizes;

  // The rest is of a Record.
  PyRef step;
  int64_t digest = 0;
  size_t check_count = 0;
  bool runs_alone = false, has_collectives = false;
  int64_t draws = 0;
  std::vector<int> inputs;
  std::vector<Number> numbers;
  // Set when some values of the numbers are refused. It takes them all, and raises.
  PyRef check_numbers;
  std::vector<Geometry> created;
  std::vector<Output> outputs;
  std::vector<Return> returns;
  std::vector<uint32_t> words;
  std::vector<int64_t> left_exact;
  bool is_padded = false;

  bool is_pointwise = false;
  // Of a replay, whose program guards these outputs, and can guard no other.
  std::optional<std::vector<int>> guarded_tensors;
  // Whether the planner was free to start padding.
  bool may_seek_padding = false;
  // The numbers that last passed. The tape's mutex guards them.
  mutable std::vector<c10::Scalar> accepted_numbers;

 private:
  void parse_record(py::handle record);
};

}  // namespace torchtpu
