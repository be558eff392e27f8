// The programs that Python has chosen for segments. All of this needs the launch lock and the GIL.
#pragma once

#include "launch/segment.h"

namespace torchtpu {

// While the launcher holds plain pointers to nodes, or between donating buffers and storing
// results, no finalizer may run.
struct CollectorPause {
  ~CollectorPause() {
    if (was_enabled) PyGC_Enable();
  }
  const bool was_enabled = PyGC_Disable();
};

// Keeps the device copy of the last scalars, which a steady loop rarely changes.
template <class Number>
class ScalarOperand {
 public:
  ScalarOperand(py::handle executable, const char* name) {
    py::object uploader = executable.attr(name);
    if (uploader.is_none()) return;
    staging_ = static_cast<Number*>(uploader.attr("staging").cast<py::buffer>().request(true).ptr);
    upload_ = hold(uploader.attr("upload"));
  }

  void add_to(py::list& arguments, c10::ArrayRef<Number> numbers) {
    if (!upload_) return;
    const size_t nbytes = numbers.size() * sizeof(Number);
    if (!array_ || std::memcmp(last_.data(), numbers.data(), nbytes) != 0) {
      std::memcpy(staging_, numbers.data(), nbytes);
      array_ = hold(handle(upload_)());
      last_ = numbers.vec();
    }
    arguments.append(handle(array_));
  }

 private:
  Number* staging_ = nullptr;
  PyRef upload_, array_;
  std::vector<Number> last_;
};

// See native/protocol.py for the fields.
struct Executable {
  explicit Executable(py::object executable);

  PyRef object, execute, handlers, all_fine;
  std::vector<int> outputs, donated;
  size_t working_bytes;
  ScalarOperand<uint32_t> words;
  ScalarOperand<double> doubles;
};

// An executable, or the promise of one.
class Selection {
 public:
  explicit Selection(py::handle selection);

  bool is_ready() const;
  // Needs only the GIL.
  void wait() const;
  // Once it is ready. Raises the compiler's error, or gives null to run the segment op by op.
  Executable* executable();
  // Whether the segment has the words that are baked into the program.
  bool accepts(const Segment& segment) const;
  bool has_failed() const { return has_failed_; }

 private:
  std::vector<std::pair<size_t, uint32_t>> baked_;
  PyRef pending_;
  std::optional<Executable> executable_;
  bool has_failed_ = false;
};
using SelectionPtr = std::shared_ptr<Selection>;

// Null when the segment should run op by op for now. Python may launch in the meantime.
SelectionPtr select_for(const Segment& segment);
void forget_selections();

}  // namespace torchtpu
