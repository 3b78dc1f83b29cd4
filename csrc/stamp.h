// Tells, before each forward, whether a model is as it was, at a fraction of Python's cost.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <utility>

namespace seqweave {

// Two hashes of the attributes of `holders`, and of the items of those that are containers.
// The first has numbers and texts by value, tensors by layout and address, and the rest by identity.
// The second has the tensors' counts of writes.
std::pair<uint64_t, uint64_t> stamp(const pybind11::list& holders);

// A view that does not keep its memory alive. It is safe only while a stamp vouches for that.
at::Tensor borrowed_view(const at::Tensor& x);

}  // namespace seqweave
