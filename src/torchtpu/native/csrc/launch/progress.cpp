#include "launch/progress.h"

#include "launch/failures.h"

namespace torchtpu {
namespace {

constexpr size_t kMostUnasked = 16, kMostUnaskedBytes = 64 << 10;

struct Unfinished {
  PyRef result;
  size_t nbytes;
  ThreadId thread;
};
auto& unfinished = immortal<std::deque<Unfinished>>();

bool finish_launches(bool waits) {
  static const py::handle is_deleted = py::str("is_deleted").release(), is_ready = py::str("is_ready").release(),
                          block_until_ready = py::str("block_until_ready").release();
  while (!unfinished.empty()) {
    const Unfinished launch = unfinished.front();
    const py::handle result = handle(launch.result);
    try {
      // A result that was donated went to a later launch, which finishes later.
      if (!result.attr(is_deleted)().cast<bool>()) {
        if (!waits && !result.attr(is_ready)().cast<bool>()) return false;
        result.attr(block_until_ready)();  // Raises if the program failed.
      }
    } catch (...) {
      if (const PyRef error = current_error(); !is_reported_by_collective(error)) add_failure(error, launch.thread);
    }
    if (!unfinished.empty() && unfinished.front().result == launch.result) unfinished.pop_front();
  }
  return true;
}

}  // namespace

void note_unfinished(PyRef result, size_t nbytes, ThreadId thread) {
  unfinished.push_back({std::move(result), nbytes, thread});
}

void note_read(const PyRef& buffer, ThreadId thread) {
  const auto recent = unfinished.end() - std::min(unfinished.size(), kMostUnasked);
  const auto found = std::ranges::find(recent, unfinished.end(), buffer, &Unfinished::result);
  if (found != unfinished.end() && found->thread == thread) unfinished.erase(found);
}

void forget_finished_if_many() {
  const auto is_large = [](const Unfinished& launch) { return launch.nbytes > kMostUnaskedBytes; };
  if (unfinished.size() > kMostUnasked || std::ranges::any_of(unfinished, is_large)) finish_launches(false);
}

bool forget_finished() { return finish_launches(false); }

void wait_for_launches() {
  read_checks();  // Waiting for a collective's check can time out, and waiting for a buffer cannot.
  if (has_stalled()) unfinished.clear();
  finish_launches(true);
}

}  // namespace torchtpu
