// The calls of all threads, in order, as lines of text for calls.py.
#include <atomic>
#include <cstdint>
#include <mutex>

#include "driver.h"

namespace {

struct Trace {
  std::mutex mutex;
  std::string lines;
};

long recordings = 0;
std::atomic<long> recording{0};

}  // namespace

long current_recording() { return recording; }

void note(const char* kind, cudaStream_t stream, const std::string& subject, size_t bytes) {
  auto& trace = immortal<Trace>();
  std::lock_guard lock(trace.mutex);
  if (recording) {
    trace.lines += std::string(kind) + '\t' + std::to_string(uintptr_t(stream)) + '\t' + subject +
                   '\t' + std::to_string(bytes) + '\n';
  }
}

EXPORT void stand_in_start() {
  auto& trace = immortal<Trace>();
  std::lock_guard lock(trace.mutex);
  trace.lines.clear();
  recording = ++recordings;
}

EXPORT const char* stand_in_stop() {
  auto& trace = immortal<Trace>();
  std::lock_guard lock(trace.mutex);
  recording = 0;
  return trace.lines.c_str();
}
