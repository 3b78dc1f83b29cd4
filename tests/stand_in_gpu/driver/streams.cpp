// Streams, events, waits of the host, and one graph capture at a time.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

#include "driver.h"

namespace {

// For each stream, how much of its work comes before some point.
using Clock = std::map<cudaStream_t, long>;

struct Capture {
  uintptr_t id;
  cudaStream_t origin;
  std::map<cudaStream_t, Clock> streams;
  std::map<cudaEvent_t, Clock> events;
};

struct State {
  std::mutex mutex;
  std::optional<Capture> capture;
  std::map<cudaEvent_t, long> recording_of;
};

std::atomic<uintptr_t> handles{0x1000};

template <class Handle>
cudaError_t create(Handle* handle) {
  *handle = Handle(handles += 16);
  return cudaSuccess;
}

// The state, for as long as this object lives.
class Locked {
 public:
  State* operator->() { return &state_; }
  bool captures(cudaStream_t s) { return state_.capture && state_.capture->streams.count(s); }
  bool captures(cudaEvent_t e) { return state_.capture && state_.capture->events.count(e); }

 private:
  State& state_ = immortal<State>();
  std::lock_guard<std::mutex> lock_{state_.mutex};
};

std::string name_of(cudaEvent_t event) { return std::to_string(uintptr_t(event)); }

}  // namespace

void enqueue(const char* kind, cudaStream_t stream, const std::string& subject, size_t bytes) {
  note(kind, stream, subject, bytes);
  if (Locked state; state.captures(stream)) ++state->capture->streams[stream][stream];
}

EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned) { return create(s); }
// calls.py tells a high-priority stream by its handle.
EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* s, unsigned, int priority) {
  *s = cudaStream_t((handles += 16) + (priority < 0 ? 8 : 0));
  return cudaSuccess;
}
EXPORT cudaError_t cudaEventCreate(cudaEvent_t* event) { return create(event); }
EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }

EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  note("record", stream, name_of(event));
  Locked state;
  state->recording_of[event] = current_recording();
  if (state.captures(stream)) {
    state->capture->events[event] = state->capture->streams[stream];
  } else if (state->capture) {
    state->capture->events.erase(event);
  }
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

EXPORT cudaError_t cudaEventDestroy(cudaEvent_t event) {
  Locked()->recording_of.erase(event);
  return cudaSuccess;
}

// Waiting for a captured event is how another stream joins the capture.
EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  note("wait", stream, name_of(event));
  if (Locked state; state.captures(event)) {
    Clock& clock = state->capture->streams[stream];
    for (auto [other, work] : state->capture->events[event]) {
      clock[other] = std::max(clock[other], work);
    }
  }
  return cudaSuccess;
}

// The device finishes nothing of a recording before it ends, so code that waits only for a device
// that is behind does wait.
EXPORT cudaError_t cudaEventQuery(cudaEvent_t event) {
  Locked state;
  if (state.captures(event)) return fail(cudaErrorCapturedEvent);
  bool is_pending = current_recording() && state->recording_of[event] == current_recording();
  return is_pending ? cudaErrorNotReady : cudaSuccess;
}

EXPORT cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  note("sync", nullptr, name_of(event));
  Locked state;
  state->recording_of.erase(event);
  return state.captures(event) ? fail(cudaErrorCapturedEvent) : cudaSuccess;
}

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  note("sync", stream, "stream");
  return Locked().captures(stream) ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

EXPORT cudaError_t cudaDeviceSynchronize() {
  note("sync", nullptr, "device");
  Locked state;
  state->recording_of.clear();
  return state->capture ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  Locked state;
  if (!stream || state->capture) return fail(cudaErrorStreamCaptureUnsupported);
  state->capture = Capture{handles += 16, stream, {{stream, {}}}, {}};
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Locked state;
  if (!state->capture || state->capture->origin != stream) {
    return fail(cudaErrorStreamCaptureUnmatched);
  }
  Capture ended = std::move(*state->capture);
  state->capture.reset();
  for (auto& [other, clock] : ended.streams) {
    if (ended.streams[stream][other] < clock[other]) return fail(cudaErrorStreamCaptureUnjoined);
  }
  *graph = cudaGraph_t(ended.id);
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                            unsigned long long* id, cudaGraph_t* graph,
                                            const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                            size_t* dependencies) {
  Locked state;
  uintptr_t capture = state.captures(stream) ? state->capture->id : 0;
  *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (id) *id = capture;
  if (graph) *graph = cudaGraph_t(capture);
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

// torch only asks whether the graph is empty.
EXPORT cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 1;
  return cudaSuccess;
}

EXPORT cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t,
                                                 unsigned long long) {
  return create(executable);
}

EXPORT cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t stream) {
  enqueue("graph", stream, "");
  return cudaSuccess;
}
