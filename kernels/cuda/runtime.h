// Errors, ownership and scope for the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <new>
#include <string>

#include "weightwire/error.h"

namespace weightwire::cuda {

inline void check_call(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // the host's next call must not find our error
  throw DeviceError(std::string(what) + " failed: " + cudaGetErrorString(status));
}

/// Makes a device current, and allows this thread's calls while another captures a graph. The
/// thread may be the host's, so both are put back.
class DeviceScope {
 public:
  DeviceScope(int index, std::nothrow_t /*tag*/) : index_(index) {
    cudaThreadExchangeStreamCaptureMode(&mode_);
    status_ = cudaGetDevice(&previous_);
    if (status_ == cudaSuccess && previous_ != index_) status_ = cudaSetDevice(index_);
  }
  explicit DeviceScope(int index) : DeviceScope(index, std::nothrow) {
    check_call(status_, "cudaSetDevice");
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (status_ == cudaSuccess && previous_ != index_) cudaSetDevice(previous_);
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }

 private:
  int index_;
  int previous_ = 0;
  cudaError_t status_;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct Destroy {
  void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
  void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
};
using OwnedStream = std::unique_ptr<CUstream_st, Destroy>;
using OwnedEvent = std::unique_ptr<CUevent_st, Destroy>;

/// Non-blocking, so that it never synchronises with the host's default stream.
inline OwnedStream make_stream() {
  cudaStream_t stream = nullptr;
  check_call(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  return OwnedStream(stream);
}

/// A thread that waits for it sleeps.
inline OwnedEvent make_event() {
  cudaEvent_t event = nullptr;
  check_call(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync),
             "cudaEventCreate");
  return OwnedEvent(event);
}

}  // namespace weightwire::cuda
