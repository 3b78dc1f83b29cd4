#include "pieces.h"

#include <ATen/Dispatch.h>
#include <ATen/EmptyTensor.h>

#include <cmath>
#include <cstring>

namespace seqweave {
namespace {

// Not a subclass, a wrapper or a lazy view, whose memory does not hold its values.
bool is_plain(const at::Tensor& x) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet usual(
      {Key::CPU, Key::ADInplaceOrView, Key::AutogradCPU, Key::AutocastCPU});
  const at::ScalarType dtype = x.scalar_type();
  return usual.isSupersetOf(x.key_set()) && x.storage().data() != nullptr &&
         (dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf ||
          dtype == at::kDouble);
}

// Some elements of a tensor, evenly spaced.
struct Vector {
  char* data;
  at::ScalarType dtype;
  int64_t step = 1;

  Vector operator+(int64_t elements) const {
    return {data + elements * static_cast<int64_t>(c10::elementSize(dtype)), dtype, step};
  }

  template <class Number>
  void load(Number* values, int64_t count) const {
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, dtype, "load", [&] {
      const auto* from = reinterpret_cast<const scalar_t*>(data);
      for (int64_t i = 0; i < count; ++i) values[i] = static_cast<Number>(from[i * step]);
    });
  }

  template <class Number>
  void store(const Number* values, int64_t count) const {
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, dtype, "store", [&] {
      auto* to = reinterpret_cast<scalar_t*>(data);
      for (int64_t i = 0; i < count; ++i) to[i * step] = static_cast<scalar_t>(values[i]);
    });
  }
};

Vector start_of(const at::Tensor& x) {
  return {static_cast<char*>(const_cast<void*>(x.const_data_ptr())), x.scalar_type(),
          x.dim() == 4 ? x.stride(3) : 1};
}

struct Place {
  int64_t sample, row, head;
};

Vector vector_at(const at::Tensor& x, Place at) {
  const at::IntArrayRef strides = x.strides();
  return start_of(x) + (at.sample * strides[0] + at.row * strides[1] + at.head * strides[2]);
}

// Loads `heads` vectors, from the one at `first`, end to end.
template <class Number>
void load_heads(const at::Tensor& x, Place first, int64_t heads, Number* values) {
  const int64_t width = x.size(3);
  for (int64_t h = 0; h < heads; ++h) {
    vector_at(x, {first.sample, first.row, first.head + h}).load(values + h * width, width);
  }
}

// Calls `visit(in the tensor, in the buffer, place in the tensor)` for each head vector.
template <class Visit>
void each_vector(const Pieces::Piece& piece, const at::Tensor& x, Vector buffer, Visit visit) {
  const auto [_, row, head, samples, rows, heads, width, by_sample, by_row, by_head, start] = piece;
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t b = 0; b < samples; ++b) {
      for (int64_t h = 0; h < heads; ++h) {
        const Place at{b, row + r, head + h};
        visit(vector_at(x, at), buffer + (start + b * by_sample + r * by_row + h * by_head), at);
      }
    }
  }
}

// Calls `run(room for two vectors)` in the type that torch would compute in.
template <class Run>
void with_room(bool is_double, int64_t width, Run run) {
  if (is_double) return run(c10::SmallVector<double, 256>(2 * width).data());
  run(c10::SmallVector<float, 256>(2 * width).data());
}

template <class Number>
Number inverse_rms_of(const Number* values, int64_t count, double eps) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += static_cast<double>(values[i]) * values[i];
  return 1 / std::sqrt(sum / count + eps);
}

bool suits(const Transform& transform, const at::Tensor& x, bool spans_heads) {
  const auto& [weight, eps, cos, sin, interleaved, statistics] = transform;
  for (const MaybeTensor* table : {&weight, &cos, &sin, &statistics}) {
    if (*table && !(is_plain(**table) && (*table)->is_contiguous() && (*table)->dim() < 4)) {
      return false;
    }
  }
  if (weight && weight->numel() != x.size(3) * (spans_heads ? x.size(2) : 1)) return false;
  if (statistics && !statistics->sizes().equals({x.size(1), x.size(0)})) return false;
  return !cos || (sin && cos->dim() == 3 && cos->sizes() == sin->sizes() &&
                  (cos->size(0) == 1 || cos->size(0) == x.size(0)) && cos->size(1) == x.size(1) &&
                  2 * cos->size(2) <= x.size(3));
}

// `room` is for one more vector.
template <class Number>
void rotate(const Transform& transform, Number* values, Number* room, Place at, int direction) {
  const auto& [weight, eps, cos, sin, interleaved, statistics] = transform;
  if (!cos) return;
  const int64_t pairs = cos->size(2), step = interleaved ? 2 : 1, gap = interleaved ? 1 : pairs;
  const int64_t offset = ((cos->size(0) > 1 ? at.sample : 0) * cos->size(1) + at.row) * pairs;
  (start_of(*cos) + offset).load(room, pairs);
  (start_of(*sin) + offset).load(room + pairs, pairs);
  for (int64_t i = 0; i < pairs; ++i) {
    const Number a = values[i * step], b = values[i * step + gap];
    const Number cosine = room[i], sine = direction * room[pairs + i];
    values[i * step] = a * cosine - b * sine;
    values[i * step + gap] = b * cosine + a * sine;
  }
}

template <class Number>
void normalize(const Transform& transform, Number* values, Number* room, int64_t width, Place at) {
  const auto& [weight, eps, cos, sin, interleaved, statistics] = transform;
  if (!weight) return;
  Number factor;
  if (statistics) {
    (start_of(*statistics) + (at.row * statistics->size(1) + at.sample)).load(&factor, 1);
  } else {
    factor = inverse_rms_of(values, width, eps);
  }
  (start_of(*weight) + (statistics ? at.head * width : 0)).load(room, width);
  for (int64_t i = 0; i < width; ++i) values[i] = values[i] * factor * room[i];
}

template <class Number>
void copy(Vector from, Vector to, Number* room, int64_t width) {
  if (from.dtype == to.dtype && from.step == 1 && to.step == 1) {
    std::memcpy(to.data, from.data, width * c10::elementSize(to.dtype));
    return;
  }
  from.load(room, width);
  to.store(room, width);
}

}  // namespace

Pieces::Pieces(std::vector<Piece> pieces, int64_t numel, at::ScalarType dtype)
    : pieces_(std::move(pieces)), numel_(numel), dtype_(dtype) {}

bool Pieces::fits(const Tensors& tensors) const {
  for (const auto& [index, row, head, samples, rows, heads, width, _0, _1, _2, _3] : pieces_) {
    const MaybeTensor& x = tensors[index];
    if (!x || !is_plain(*x) || x->dim() != 4) return false;
    const at::IntArrayRef sizes = x->sizes();
    if (sizes[0] != samples || sizes[1] < row + rows || sizes[2] < head + heads ||
        sizes[3] != width) {
      return false;
    }
  }
  return true;
}

MaybeTensor Pieces::pack(const Tensors& tensors, const Transforms& transforms) const {
  if (!fits(tensors)) return {};
  for (size_t i = 0; i < transforms.size(); ++i) {
    const MaybeTensor& x = tensors[i];
    if (!transforms[i] || !x) continue;
    const bool spans_heads = std::get<5>(*transforms[i]).has_value();
    if (x->dim() != 4 || !suits(*transforms[i], *x, spans_heads)) return {};
  }
  at::Tensor buffer = at::detail::empty_cpu({numel_}, dtype_);
  for (const Piece& piece : pieces_) {
    const int64_t index = piece[0], width = piece[6];
    const at::Tensor& x = *tensors[index];
    const Transform* transform = index < 2 && transforms[index] ? &*transforms[index] : nullptr;
    with_room(x.scalar_type() == at::kDouble, width, [&](auto* room) {
      each_vector(piece, x, start_of(buffer), [&](Vector own, Vector packed, Place place) {
        if (!transform) return copy(own, packed, room, width);
        own.load(room, width);
        normalize(*transform, room, room + width, width, place);
        rotate(*transform, room, room + width, place, 1);
        packed.store(room, width);
      });
    });
  }
  return buffer;
}

bool Pieces::unpack(const at::Tensor& buffer, const Tensors& tensors,
                    std::array<bool, 3> add) const {
  if (!is_plain(buffer) || buffer.scalar_type() != dtype_ || buffer.dim() != 1 ||
      buffer.numel() != numel_ || !buffer.is_contiguous() || !fits(tensors)) {
    return false;
  }
  for (const Piece& piece : pieces_) {
    const int64_t index = piece[0], width = piece[6];
    const at::Tensor& x = *tensors[index];
    with_room(x.scalar_type() == at::kDouble || dtype_ == at::kDouble, width, [&](auto* room) {
      each_vector(piece, x, start_of(buffer), [&](Vector own, Vector packed, Place) {
        if (!add[index]) return copy(packed, own, room, width);
        own.load(room, width);
        packed.load(room + width, width);
        for (int64_t i = 0; i < width; ++i) room[i] += room[width + i];
        own.store(room, width);
      });
    });
  }
  return true;
}

MaybeTensor inverse_rms(const at::Tensor& x, double eps) {
  if (!is_plain(x) || x.dim() != 4) return {};
  const int64_t samples = x.size(0), rows = x.size(1), heads = x.size(2), width = x.size(3);
  const bool is_double = x.scalar_type() == at::kDouble;
  at::Tensor result = at::detail::empty_cpu({rows, samples}, is_double ? at::kDouble : at::kFloat);
  std::vector<double> values(heads * width);
  for (int64_t token = 0; token < rows * samples; ++token) {
    load_heads(x, {token % samples, token / samples, 0}, heads, values.data());
    const double factor = inverse_rms_of(values.data(), heads * width, eps);
    (start_of(result) + token).store(&factor, 1);
  }
  return result;
}

bool transform_backward(const Transform& transform, const at::Tensor& grad, const MaybeTensor& x,
                        const at::Tensor& dx, const MaybeTensor& dweight) {
  const MaybeTensor& weight = std::get<0>(transform);
  const auto fits = [&](const MaybeTensor& y) {
    return y && is_plain(*y) && y->dim() == 4 && y->sizes() == grad.sizes();
  };
  if (!fits(grad) || !fits(dx) || (weight && !fits(x))) return false;
  const int64_t samples = grad.size(0), rows = grad.size(1), width = grad.size(3);
  const bool spans_heads = weight && weight->numel() > width;
  const int64_t heads = spans_heads ? grad.size(2) : 1, count = heads * width;  // of one norm
  if (!suits(transform, grad, spans_heads)) return false;
  if (dweight && !(is_plain(*dweight) && dweight->sizes().equals({count}) &&
                   dweight->is_contiguous())) {
    return false;
  }
  std::vector<double> grads(count), values(count), weights(count), sums(count);
  if (weight) start_of(*weight).load(weights.data(), count);
  for (int64_t token = 0; token < samples * rows; ++token) {
    for (int64_t head = 0; head < grad.size(2); head += heads) {
      const Place at{token / rows, token % rows, head};
      load_heads(grad, at, heads, grads.data());
      for (int64_t h = 0; h < heads; ++h) {
        rotate(transform, grads.data() + h * width, values.data(), at, -1);
      }
      if (weight) {
        load_heads(*x, at, heads, values.data());
        const double factor = inverse_rms_of(values.data(), count, std::get<1>(transform));
        double along = 0;
        for (int64_t i = 0; i < count; ++i) {
          values[i] *= factor;
          sums[i] += values[i] * grads[i];
          along += values[i] * grads[i] * weights[i];
        }
        for (int64_t i = 0; i < count; ++i) {
          grads[i] = (grads[i] * weights[i] - values[i] * along / count) * factor;
        }
      }
      for (int64_t h = 0; h < heads; ++h) {
        vector_at(dx, {at.sample, at.row, head + h}).store(grads.data() + h * width, width);
      }
    }
  }
  if (dweight) start_of(*dweight).store(sums.data(), count);
  return true;
}

}  // namespace seqweave
