// The kernels for small tensors on the CPU, where torch takes far longer to start each operator
// than to run it. seqweave_ops/packing.py and norm_rope.py have their twins.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <tuple>
#include <vector>

namespace seqweave {

using MaybeTensor = std::optional<at::Tensor>;
using Tensors = std::array<MaybeTensor, 3>;
// weight, eps, cos, sin, interleaved and inverse_rms, as in seqweave_ops/norm_rope.py
using Transform = std::tuple<MaybeTensor, double, MaybeTensor, MaybeTensor, bool, MaybeTensor>;
using Transforms = std::array<std::optional<Transform>, 2>;

// Both methods decline whatever is not plain CPU memory of a fitting shape, and then touch nothing.
class Pieces {
 public:
  // tensor, first row, first head, the piece's 4 sizes, its 3 outer strides and its offset
  using Piece = std::array<int64_t, 11>;

  Pieces(std::vector<Piece> pieces, int64_t numel, at::ScalarType dtype);

  MaybeTensor pack(const Tensors& tensors, const Transforms& transforms) const;
  bool unpack(const at::Tensor& buffer, const Tensors& tensors, std::array<bool, 3> add) const;

 private:
  bool fits(const Tensors& tensors) const;

  std::vector<Piece> pieces_;
  int64_t numel_;
  at::ScalarType dtype_;
};

// [s, B] for [B, s, heads, width], each over all of a token's heads. It declines likewise.
MaybeTensor inverse_rms(const at::Tensor& x, double eps);

// Fills `dx`, and `dweight` if it is given. Only a norm needs `x`. It declines likewise.
bool transform_backward(const Transform& transform, const at::Tensor& grad, const MaybeTensor& x,
                        const at::Tensor& dx, const MaybeTensor& dweight);

}  // namespace seqweave
