// The end of the process. Python kills a daemon thread wherever it next takes the GIL, which C++
// code does not survive. So other threads stop for good before they next enter the core.
#pragma once

namespace torchtpu {

// Lives for as long as a thread uses Python or launches.
class Visit {
 public:
  Visit();
  ~Visit();
  Visit(const Visit&) = delete;
};

// Lives for as long as a backward pass, whose thread PyTorch waits for at exit.
class OpenPass {
 public:
  OpenPass();
  ~OpenPass();
  OpenPass(const OpenPass&) = delete;
};

// Waits until no other thread is within the core. Call it without the GIL.
void stop_other_threads();
// The process will exit with status 1, unless it has another one than 0.
void fail_at_exit();

}  // namespace torchtpu
