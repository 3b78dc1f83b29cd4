// Each matrix product counts as one launch. Arguments that are not named are not read.
#include "driver.h"

namespace {

// torch sets it before every product.
thread_local cudaStream_t current_stream = nullptr;

}  // namespace

EXPORT int cublasSetStream_v2(void*, cudaStream_t stream) {
  current_stream = stream;
  return 0;
}

EXPORT int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                          void*, int* found) {
  *found = 1;
  return 0;
}

#define PRODUCT(name)                         \
  EXPORT int name() {                         \
    enqueue("kernel", current_stream, #name); \
    return 0;                                 \
  }

PRODUCT(cublasSgemm_v2)
PRODUCT(cublasSgemv_v2)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasDgemm_v2)
PRODUCT(cublasDgemv_v2)
PRODUCT(cublasDgemmStridedBatched)
PRODUCT(cublasCgemm_v2)
PRODUCT(cublasCgemv_v2)
PRODUCT(cublasCgemmStridedBatched)
PRODUCT(cublasZgemm_v2)
PRODUCT(cublasZgemv_v2)
PRODUCT(cublasZgemmStridedBatched)
PRODUCT(cublasGemmEx)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasLtMatmul)
