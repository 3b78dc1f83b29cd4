// Checks and views of the buffers that c10d is given. gloo would take a strided or wrongly sized
// buffer and give garbage, or abort the process.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

namespace seqweave {

using Counts = std::vector<int64_t>;

inline at::Tensor flat(const at::Tensor& buffer, at::ScalarType dtype) {
  // Detaches, and spares the views autograd's records, which cost more than the views.
  at::AutoDispatchBelowADInplaceOrView untracked;
  // view(-1) would keep the arbitrary stride of a tensor with one element or none.
  return buffer.as_strided({buffer.numel()}, {1}).view(dtype);
}

// Backends refuse some dtypes, such as float8, but all of them move bytes.
inline at::Tensor bytes(const at::Tensor& buffer) { return flat(buffer, at::kByte); }

// For reductions, which NCCL does not do on complex numbers.
inline at::Tensor numbers(const at::Tensor& buffer) {
  return flat(buffer, c10::toRealValueType(buffer.scalar_type()));
}

inline void check_layout(const std::string& name, const at::Tensor& buffer) {
  if (!buffer.is_contiguous()) throw std::invalid_argument(name + " must be contiguous");
  if (buffer.is_conj() || buffer.is_neg()) {
    throw std::invalid_argument(name + " must not be a lazily conjugated or negated view");
  }
}

inline void check_pair(const at::Tensor& recv, const at::Tensor& send) {
  check_layout("recv", recv);
  check_layout("send", send);
  if (recv.dtype() != send.dtype() || recv.device() != send.device()) {
    throw std::invalid_argument("recv and send must have the same dtype and device");
  }
}

inline void check_size(const std::string& name, const at::Tensor& buffer, int64_t expected) {
  if (buffer.numel() != expected) {
    throw std::invalid_argument(name + " has " + std::to_string(buffer.numel()) +
                                " elements, but " + std::to_string(expected) + " are needed");
  }
}

inline Counts byte_counts(const std::string& name, const at::Tensor& buffer, Counts counts,
                          int ranks) {
  if (std::ssize(counts) != ranks || *std::min_element(counts.begin(), counts.end()) < 0) {
    throw std::invalid_argument(name + "_counts must be " + std::to_string(ranks) +
                                " counts, none negative");
  }
  check_size(name, buffer, std::accumulate(counts.begin(), counts.end(), int64_t{0}));
  for (int64_t& count : counts) count *= buffer.element_size();
  return counts;
}

}  // namespace seqweave
