// One library in place of libcudart, libcuda, libnccl and cuBLAS. Work is noted and never done.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

// For state that torch uses before this library's constructors and after its destructors.
template <class State>
State& immortal() {
  static auto* state = new State;
  return *state;
}

// trace.cpp. The arguments are the fields of calls.py's Call.
void note(const char* kind, cudaStream_t stream, const std::string& subject, size_t bytes = 0);
long current_recording();  // 0 between recordings

// streams.cpp
void enqueue(const char* kind, cudaStream_t stream, const std::string& subject, size_t bytes = 0);

// launches.cpp. Keeps `error` for cudaGetLastError.
cudaError_t fail(cudaError_t error);
