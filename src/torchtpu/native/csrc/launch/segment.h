// The wiring of some consecutive nodes: what a program is keyed on.
#pragma once

#include "record/tape.h"

namespace torchtpu {

// Slots number the values: input i is -1 - i, and the nodes' outputs count up from 0.
struct Segment {
  // Needs the launch lock. A segment behind the queue is described as it will be in its turn.
  Segment(c10::ArrayRef<Node*> nodes, bool is_behind_queue);

  bool is_dead() const { return live.empty() && !has_checks; }

  // Whether the node's verdicts are left out of the program's flag.
  bool skips_checks_of(const Node& node) const;
  Scalars scalars() const;
  // These need the GIL.
  py::list calls_to_python() const;
  py::object to_python() const;

  c10::ArrayRef<Node*> nodes;
  c10::SmallVector<Value*, 8> inputs, produced;
  // Slots that outlive the segment, and inputs that it overwrites and nothing else holds.
  c10::SmallVector<int, 8> live, donatable;
  bool has_checks = false, has_guards = false, has_collectives = false, awaits_collectives = false;
  Doubt* doubt = nullptr;
  // The program's structure, followed by `live` and `donatable`.
  Key key;
};

}  // namespace torchtpu
