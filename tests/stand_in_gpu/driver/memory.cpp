// Device memory is addresses with nothing behind them: host code that touches it crashes, as it
// would with a GPU, and every byte that is copied out of it is the same.
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "driver.h"

namespace {

struct Allocation {
  size_t bytes;
  cudaMemoryType type;
};

struct Memory {
  std::mutex mutex;
  std::map<const char*, Allocation> by_start;
};

std::atomic<int> byte_read{0};

cudaError_t allocate(void** pointer, size_t bytes, cudaMemoryType type) {
  bytes += !bytes;
  int access = type == cudaMemoryTypeHost ? PROT_READ | PROT_WRITE : PROT_NONE;
  *pointer = mmap(nullptr, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  auto& memory = immortal<Memory>();
  std::lock_guard lock(memory.mutex);
  memory.by_start[static_cast<char*>(*pointer)] = {bytes, type};
  return cudaSuccess;
}

cudaMemoryType type_of(const void* pointer) {
  auto& memory = immortal<Memory>();
  std::lock_guard lock(memory.mutex);
  auto after = memory.by_start.upper_bound(static_cast<const char*>(pointer));
  if (after == memory.by_start.begin()) return cudaMemoryTypeUnregistered;
  auto [start, allocation] = *--after;
  return pointer < start + allocation.bytes ? allocation.type : cudaMemoryTypeUnregistered;
}

}  // namespace

EXPORT void stand_in_read_as(int byte) { byte_read = byte; }

EXPORT cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate(pointer, bytes, cudaMemoryTypeDevice);
}

EXPORT cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return allocate(pointer, bytes, cudaMemoryTypeHost);
}

EXPORT cudaError_t cudaFree(void* pointer) {
  auto& memory = immortal<Memory>();
  std::lock_guard lock(memory.mutex);
  if (auto entry = memory.by_start.extract(static_cast<char*>(pointer))) {
    munmap(pointer, entry.mapped().bytes);
  }
  return cudaSuccess;
}

EXPORT cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  *found = {};
  found->type = type_of(pointer);
  return cudaSuccess;
}

// How Triton's launcher refuses a CPU tensor.
EXPORT CUresult cuPointerGetAttribute(void* found, CUpointer_attribute, CUdeviceptr pointer) {
  *static_cast<CUdeviceptr*>(found) = pointer;
  bool is_known = type_of(reinterpret_cast<void*>(pointer)) != cudaMemoryTypeUnregistered;
  return is_known ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

EXPORT cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t stream) {
  if (!bytes) return cudaSuccess;
  if (type_of(to) == cudaMemoryTypeDevice) {
    bool is_local = type_of(from) == cudaMemoryTypeDevice;
    enqueue("copy", stream, is_local ? "on device" : "to device", bytes);
    return cudaSuccess;
  }
  enqueue("copy", stream, "to host", bytes);
  // No one reads offloaded activations, and filling them would take the memory that they claim.
  if (bytes < (1 << 24) || type_of(to) != cudaMemoryTypeHost) std::memset(to, byte_read, bytes);
  // Only a copy into pinned memory lets the host go on.
  return type_of(to) == cudaMemoryTypeHost ? cudaSuccess : cudaStreamSynchronize(stream);
}

EXPORT cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

EXPORT cudaError_t cudaMemsetAsync(void*, int, size_t bytes, cudaStream_t stream) {
  enqueue("memset", stream, "", bytes);
  return cudaSuccess;
}
