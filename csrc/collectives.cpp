#include "collectives.h"

#include <torch/version.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace seqweave {
namespace {

using c10d::ProcessGroup;

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 13
constexpr auto kAllToAll = &ProcessGroup::all_to_all_single;
constexpr auto kAllGather = &ProcessGroup::all_gather_single;
constexpr auto kReduceScatter = &ProcessGroup::reduce_scatter_single;
#else
constexpr auto kAllToAll = &ProcessGroup::alltoall_base;
constexpr auto kAllGather = &ProcessGroup::_allgather_base;
constexpr auto kReduceScatter = &ProcessGroup::_reduce_scatter_base;
#endif

// Empty counts mean equal parts.
c10::intrusive_ptr<c10d::Work> exchange_bytes(ProcessGroup& group, const at::Tensor& recv,
                                              const at::Tensor& send, Counts recv_bytes = {},
                                              Counts send_bytes = {}) {
  at::Tensor output = bytes(recv), input = bytes(send);
  return (group.*kAllToAll)(output, input, recv_bytes, send_bytes, {});
}

c10d::ReduceOp reduce_op(const std::string& name) {
  if (name == "sum") return c10d::ReduceOp::SUM;
  if (name == "max") return c10d::ReduceOp::MAX;
  if (name == "min") return c10d::ReduceOp::MIN;
  if (name == "product") return c10d::ReduceOp::PRODUCT;
  throw std::invalid_argument("op must be sum, max, min or product, not '" + name + "'");
}

}  // namespace

std::unique_ptr<Handle> all_to_all(ProcessGroup& group, const at::Tensor& recv,
                                   const at::Tensor& send, const Counts& recv_counts,
                                   const Counts& send_counts) {
  check_pair(recv, send);
  Counts recv_bytes = byte_counts("recv", recv, recv_counts, group.getSize());
  Counts send_bytes = byte_counts("send", send, send_counts, group.getSize());
  if (recv_counts[group.getRank()] != send_counts[group.getRank()]) {
    throw std::invalid_argument("a rank must receive from itself as much as it sends to itself");
  }
  auto work = exchange_bytes(group, recv, send, std::move(recv_bytes), std::move(send_bytes));
  return std::make_unique<Handle>(std::move(work), recv, send);
}

std::unique_ptr<Handle> all_gather(ProcessGroup& group, const at::Tensor& recv,
                                   const at::Tensor& send) {
  check_pair(recv, send);
  check_size("recv", recv, send.numel() * group.getSize());
  at::Tensor output = bytes(recv), input = bytes(send);
  return std::make_unique<Handle>((group.*kAllGather)(output, input, {}), recv, send);
}

std::unique_ptr<Handle> reduce_scatter(ProcessGroup& group, const at::Tensor& recv,
                                       const at::Tensor& send, bool direct) {
  check_pair(recv, send);
  check_size("send", send, recv.numel() * group.getSize());
  if (direct || (!group.getDeviceTypes().empty() &&
                 group.getBackend(recv.device().type())->getBackendName() != "gloo")) {
    at::Tensor output = numbers(recv), input = numbers(send);
    return std::make_unique<Handle>((group.*kReduceScatter)(output, input, {}), recv, send);
  }
  // gloo's own is an all-reduce in disguise, and never reports that it has completed. A group
  // written in Python lists no backend, and seldom has one.
  at::Tensor terms = send.new_empty({group.getSize(), recv.numel()});
  return std::make_unique<Handle>(exchange_bytes(group, terms, send), recv, send, terms);
}

std::unique_ptr<Handle> all_reduce(ProcessGroup& group, const at::Tensor& buffer,
                                   const std::string& op) {
  check_layout("buffer", buffer);
  c10d::AllreduceOptions options;
  options.reduceOp = reduce_op(op);
  if (buffer.is_complex() && op != "sum") {
    throw std::invalid_argument("a complex buffer can only be summed");
  }
  std::vector<at::Tensor> tensors{numbers(buffer)};
  return std::make_unique<Handle>(group.allreduce(tensors, options), buffer, buffer);
}

std::unique_ptr<Handle> broadcast(ProcessGroup& group, const at::Tensor& buffer, int src) {
  check_layout("buffer", buffer);
  if (src < 0 || src >= group.getSize()) {
    throw std::invalid_argument("src must be a rank of the group");
  }
  c10d::BroadcastOptions options;
  options.rootRank = src;
  std::vector<at::Tensor> tensors{bytes(buffer)};
  return std::make_unique<Handle>(group.broadcast(tensors, options), buffer, buffer);
}

}  // namespace seqweave
