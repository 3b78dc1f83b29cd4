// NCCL with no peers. Nothing moves or blocks; traces show whether the ranks' calls pair up.

// nccl.h does not use the narrow floats that it includes, and they need the toolkit's headers.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>

#include "driver.h"

struct ncclComm {
  int size, rank;
};

namespace {

ncclResult_t transfer(const char* kind, const std::string& subject, size_t count,
                      ncclDataType_t type, cudaStream_t stream) {
  size_t width = 1;
  if (type == ncclFloat16 || type == ncclBfloat16) width = 2;
  if (type == ncclInt32 || type == ncclUint32 || type == ncclFloat32) width = 4;
  if (type == ncclInt64 || type == ncclUint64 || type == ncclFloat64) width = 8;
  enqueue(kind, stream, subject, count * width);
  return ncclSuccess;
}

}  // namespace

EXPORT ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId, int rank,
                                           ncclConfig_t* config) {
  *comm = new ncclComm{size, rank};
  note("connect", nullptr, std::to_string(config->maxCTAs));
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommDestroy(ncclComm_t) {
  note("disconnect", nullptr, "");
  return ncclSuccess;
}

// The size of a part is known only to all ranks together, so it passes for the whole.
EXPORT ncclResult_t ncclCommSplit(ncclComm_t whole, int, int key, ncclComm_t* part, ncclConfig_t*) {
  *part = new ncclComm{whole->size, key};
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  return *error = ncclSuccess;
}

EXPORT ncclResult_t ncclSend(const void*, size_t count, ncclDataType_t type, int peer, ncclComm_t,
                             cudaStream_t stream) {
  return transfer("send", std::to_string(peer), count, type, stream);
}

EXPORT ncclResult_t ncclRecv(void*, size_t count, ncclDataType_t type, int peer, ncclComm_t,
                             cudaStream_t stream) {
  return transfer("receive", std::to_string(peer), count, type, stream);
}

// NCCL makes sends and receives of it too.
EXPORT ncclResult_t ncclAlltoAll(const void* send, void* receive, size_t count, ncclDataType_t type,
                                 ncclComm_t comm, cudaStream_t stream) {
  for (int peer = 0; peer < comm->size; ++peer) {
    ncclSend(send, count, type, peer, comm, stream);
    ncclRecv(receive, count, type, peer, comm, stream);
  }
  return ncclSuccess;
}

EXPORT ncclResult_t ncclAllGather(const void*, void*, size_t count, ncclDataType_t type, ncclComm_t,
                                  cudaStream_t stream) {
  return transfer("collective", "all_gather", count, type, stream);
}

EXPORT ncclResult_t ncclAllReduce(const void*, void*, size_t count, ncclDataType_t type,
                                  ncclRedOp_t op, ncclComm_t, cudaStream_t stream) {
  return transfer("collective", "all_reduce " + std::to_string(op), count, type, stream);
}

EXPORT ncclResult_t ncclReduceScatter(const void*, void*, size_t count, ncclDataType_t type,
                                      ncclRedOp_t op, ncclComm_t, cudaStream_t stream) {
  return transfer("collective", "reduce_scatter " + std::to_string(op), count, type, stream);
}

EXPORT ncclResult_t ncclBcast(void*, size_t count, ncclDataType_t type, int root, ncclComm_t,
                              cudaStream_t stream) {
  return transfer("collective", "broadcast " + std::to_string(root), count, type, stream);
}

EXPORT ncclResult_t ncclBroadcast(const void*, void* buffer, size_t count, ncclDataType_t type,
                                  int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBcast(buffer, count, type, root, comm, stream);
}
