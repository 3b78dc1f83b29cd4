#include "handle.h"

#include <ATen/ops/sum.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "buffers.h"

namespace seqweave {
namespace {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace

Handle::Handle(c10::intrusive_ptr<c10d::Work> work, at::Tensor recv, at::Tensor send,
               at::Tensor terms)
    : work_(std::move(work)),
      recv_(std::move(recv)),
      send_(std::move(send)),
      terms_(std::move(terms)) {
  if (!recv_.is_cpu()) stream_ = current_stream(recv_.device());
}

Handle::~Handle() {
  // On the CPU the work keeps its own buffers alive, and waiting could block on a lost peer.
  if (!stream_) return;
  terms_.reset();
  try {
    finish();
  } catch (const std::exception&) {
    // Nobody wants this result; the group reports its failure on the next collective.
  }
}

at::Tensor Handle::wait() {
  std::lock_guard lock(mutex_);
  finish();
  if (stream_) {
    const c10::Stream current = current_stream(recv_.device());
    if (current != *stream_) {
      c10::Event arrived(stream_->device_type());
      arrived.record(*stream_);
      arrived.block(current);
      recv_.record_stream(current);
    }
  }
  return recv_;
}

bool Handle::is_completed() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && (!work_ || work_->isCompleted());
}

void Handle::finish() {
  if (!work_) return;
  c10::OptionalStreamGuard guard(stream_);
  work_->wait();  // With a timeout, NCCL would block the host.
  if (terms_.defined()) {
    at::Tensor total = flat(recv_, recv_.scalar_type());
    at::sum_out(total, terms_, 0);
  }
  work_.reset();
  send_.reset();
  terms_.reset();
}

}  // namespace seqweave
