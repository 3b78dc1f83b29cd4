#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace seqweave {

// A collective in flight.
//
// Work::wait() orders only the current stream, and the allocator reuses a freed buffer as soon as
// the stream that allocated it allows. So the handle owns the buffers, and lets go of them only
// after it has ordered the stream on which the collective started.
class Handle {
 public:
  // If `terms` is given, the collective fills that, and `recv` gets the sum of its rows.
  Handle(c10::intrusive_ptr<c10d::Work> work, at::Tensor recv, at::Tensor send,
         at::Tensor terms = {});
  ~Handle();

  // Gives `recv`, safe to read on the current stream. May be called again, on any stream.
  at::Tensor wait();
  bool is_completed();

 private:
  void finish();

  std::mutex mutex_;                     // wait() runs without the GIL
  c10::intrusive_ptr<c10d::Work> work_;  // null once finished: gloo must not be waited on twice
  at::Tensor recv_, send_, terms_;
  std::optional<c10::Stream> stream_;  // none on the CPU
};

}  // namespace seqweave
