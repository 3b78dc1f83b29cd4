// Kernel launches, by name: torch's through the runtime, Triton's and NVRTC's through the driver.
#include <cstring>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "driver.h"

namespace {

struct Kernels {
  std::mutex mutex;
  std::unordered_map<const void*, const char*> names;
};

struct Configuration {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
};

thread_local Configuration pushed;
thread_local cudaError_t last_error = cudaSuccess;

const char* name_of(const void* function) {
  auto& kernels = immortal<Kernels>();
  std::lock_guard lock(kernels.mutex);
  auto found = kernels.names.find(function);
  return found == kernels.names.end() ? "unnamed" : found->second;
}

bool launch(const char* name, dim3 grid, cudaStream_t stream) {
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535) return false;
  enqueue("kernel", stream, name);
  return true;
}

}  // namespace

cudaError_t fail(cudaError_t error) { return last_error = error; }
EXPORT cudaError_t cudaPeekAtLastError() { return last_error; }
EXPORT cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

// For the operators that cudnn.py replaces.
EXPORT void stand_in_launch(const char* name, cudaStream_t stream) { launch(name, {}, stream); }

EXPORT void** __cudaRegisterFatBinary(void*) { return &immortal<void*>(); }

EXPORT void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  auto& kernels = immortal<Kernels>();
  std::lock_guard lock(kernels.mutex);
  kernels.names[function] = name;
}

EXPORT cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared,
                                            cudaStream_t stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}

EXPORT cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                              cudaStream_t* stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared = pushed.shared;
  *stream = pushed.stream;
  return cudaSuccess;
}

EXPORT cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3, void**, size_t,
                                    cudaStream_t stream) {
  bool is_valid = launch(name_of(function), grid, stream);
  return is_valid ? cudaSuccess : fail(cudaErrorInvalidConfiguration);
}

EXPORT cudaError_t __cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                                      size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(function, grid, block, arguments, shared, stream);
}

EXPORT cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* function,
                                       void** arguments) {
  return cudaLaunchKernel(function, how->gridDim, how->blockDim, arguments, 0, how->stream);
}

EXPORT cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
  *found = {};
  found->maxThreadsPerBlock = 1024;
  found->binaryVersion = found->ptxVersion = 90;
  found->numRegs = 32;
  return cudaSuccess;
}

EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*,
                                                                          int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

EXPORT CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = CUmodule(1);
  return CUDA_SUCCESS;
}

// A function of the driver is its own name.
EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = reinterpret_cast<CUfunction>(strdup(name));
  return CUDA_SUCCESS;
}

EXPORT CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned,
                               unsigned, unsigned, unsigned, CUstream stream, void**, void**) {
  bool is_valid = launch(reinterpret_cast<char*>(function), {x, y, z}, stream);
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

EXPORT CUresult cuLaunchKernelEx(const CUlaunchConfig* how, CUfunction function, void**, void**) {
  return cuLaunchKernel(function, how->gridDimX, how->gridDimY, how->gridDimZ, 1, 1, 1, 0,
                        how->hStream, nullptr, nullptr);
}

EXPORT CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}
