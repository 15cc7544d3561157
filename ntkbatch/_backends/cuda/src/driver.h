// The few calls of the CUDA driver that the host makes. Python finds them, and loads the kernels,
// so that building and loading this library need no CUDA.
#pragma once

#include <atomic>
#include <cstdio>

#include "launch.h"

namespace ntkbatch {
namespace {

// In the order of `DRIVER_CALLS` in gpu.py. Each returns 0, or the number of an error.
struct Driver {
  int (*launch)(void* kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                unsigned, unsigned shared_bytes, void* stream, void** parameters, void** extra);
  int (*fill)(void* to, unsigned char value, std::size_t bytes, void* stream);
  int (*copy_to_host)(void* to, const void* from, std::size_t bytes, void* stream);
  int (*wait)(void* stream);
  int (*error_name)(int error, const char** name);
  int (*context_of)(void* stream, void** context);
  int (*push_context)(void* context);
  int (*pop_context)(void** context);
};

// The kernels of one variant. They stay loaded for as long as the process lives.
struct Module {
  Driver driver;
  void* kernels[kKernels];
  bool is_double, ntk;
  std::uint32_t listed;
  const Module* next;
};

std::atomic<const Module*> modules{nullptr};

// A bit for each of `Activations` that a schedule has.
inline std::uint32_t listed_in(const Header& header) {
  std::uint32_t listed = 0;
  for (int s = 0; s < header.steps; ++s) {
    const int activation = steps_of(&header)[s].activation;
    if (activation >= kListed) listed |= 1u << (activation - kListed);
  }
  return listed;
}

// One call's work on XLA's stream. After a fault it does nothing more.
class Stream {
 public:
  Stream(void* stream, std::uint32_t listed) : stream_(stream), listed_(listed) {
    if (!modules.load()) fault_ = kNotLoaded;
    // Fills and copies need a current context, which XLA's interface doesn't promise this thread.
    if (!fault_) check(driver().context_of(stream, &context_));
    if (!fault_) check(driver().push_context(context_));
    if (fault_) context_ = nullptr;
  }
  Stream(const Stream&) = delete;
  ~Stream() {
    if (context_) driver().pop_context(&context_);
  }

  const char* fault() const { return fault_; }

  void launch(bool is_double, bool ntk, Kernel kernel, Index blocks, Index threads,
              Index shared_bytes, Launch& parameter) {
    const Module* module = modules.load();
    while (module &&
           (module->is_double != is_double || module->ntk != ntk || module->listed != listed_)) {
      module = module->next;
    }
    if (!module && !fault_) fault_ = kNotLoaded;
    if (fault_) return;
    void* parameters[] = {&parameter};
    check(driver().launch(module->kernels[kernel], blocks, 1, 1, threads, 1, 1, shared_bytes,
                          stream_, parameters, nullptr));
  }

  void clear(void* data, Index bytes) {
    if (!fault_) check(driver().fill(data, 0, bytes, stream_));
  }

  // Waits for the stream.
  void fetch(void* to, const void* from, Index bytes) {
    if (!fault_) check(driver().copy_to_host(to, from, bytes, stream_));
    if (!fault_) check(driver().wait(stream_));
  }

 private:
  static constexpr char kNotLoaded[] =
      "ntkbatch: this program's CUDA kernels are not loaded. Trace it again in this process.";

  static const Driver& driver() { return modules.load()->driver; }

  void check(int error) {
    if (!error) return;
    static thread_local char message[160];
    const char* name = nullptr;
    driver().error_name(error, &name);
    std::snprintf(message, sizeof message,
                  "ntkbatch: the CUDA kernels failed with %s. Pass backend=\"xla\".",
                  name ? name : "an unknown error");
    fault_ = message;
  }

  void *stream_, *context_ = nullptr;
  std::uint32_t listed_;
  const char* fault_ = nullptr;
};

}  // namespace
}  // namespace ntkbatch
