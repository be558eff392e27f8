#include "ending.h"

#include <torch/csrc/autograd/graph_task.h>
#include <unistd.h>

#include <chrono>
#include <thread>

#include "python.h"

namespace torchtpu {
namespace {

// A thread that waits for a peer may never leave.
constexpr std::chrono::seconds kLongestWaitForThreads(30);

std::atomic<bool> is_ending = false;
std::atomic<int> visitors = 0, open_passes = 0;
thread_local int visit_depth = 0;
thread_local bool is_last_thread = false;

[[noreturn]] void sleep_for_good() {
  for (;;) pause();
}

void enter(std::atomic<int>& count, bool may_stop) {
  ++count;
  if (!is_ending || is_last_thread || !may_stop) return;
  --count;
  if (Py_IsInitialized() && PyGILState_Check()) PyEval_SaveThread();
  sleep_for_good();
}

}  // namespace

Visit::Visit() {
  if (visit_depth++ > 0) return;
  enter(visitors, open_passes == 0 || torch::autograd::get_current_graph_task_id() == -1);
}

Visit::~Visit() {
  if (--visit_depth == 0) --visitors;
}

OpenPass::OpenPass() { enter(open_passes, visit_depth == 0 && open_passes == 0); }
OpenPass::~OpenPass() { --open_passes; }

void stop_other_threads() {
  is_last_thread = is_ending = true;
  // For a thread that Python kills in PyTorch's own code, on its way back from an op.
  static const std::terminate_handler usual = std::set_terminate([] {
    if (!is_last_thread && !Py_IsInitialized()) sleep_for_good();
    usual();
  });
  const auto deadline = std::chrono::steady_clock::now() + kLongestWaitForThreads;
  while (visitors + open_passes > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void fail_at_exit() {
  on_exit([](int status, void*) { if (status == 0) std::fflush(nullptr), _exit(1); }, nullptr);
}

}  // namespace torchtpu
