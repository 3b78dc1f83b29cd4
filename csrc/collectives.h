// Asynchronous collectives over c10d. seqweave_ops/backend.py describes the interface, and
// seqweave_ops/fallback.py must issue the same collectives, so that ranks can mix the two.
#pragma once

#include <memory>
#include <string>

#include "buffers.h"
#include "handle.h"

namespace c10d {
class ProcessGroup;
}

namespace seqweave {

std::unique_ptr<Handle> all_to_all(c10d::ProcessGroup& group, const at::Tensor& recv,
                                   const at::Tensor& send, const Counts& recv_counts,
                                   const Counts& send_counts);

std::unique_ptr<Handle> all_gather(c10d::ProcessGroup& group, const at::Tensor& recv,
                                   const at::Tensor& send);

std::unique_ptr<Handle> reduce_scatter(c10d::ProcessGroup& group, const at::Tensor& recv,
                                       const at::Tensor& send, bool direct);

std::unique_ptr<Handle> all_reduce(c10d::ProcessGroup& group, const at::Tensor& buffer,
                                   const std::string& op);

// In place, from the rank `src` of the group.
std::unique_ptr<Handle> broadcast(c10d::ProcessGroup& group, const at::Tensor& buffer, int src);

}  // namespace seqweave
