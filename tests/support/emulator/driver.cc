// Stands in for libcuda. A module is a shared library, and each thread of a block is a fiber.
//
// A fiber runs until it waits at a barrier or a shuffle. Fibers and blocks go in an order that
// changes with each launch, and shared memory starts as NaN, so a missing barrier gives wrong
// values.
#include <dlfcn.h>
#include <ucontext.h>

#include <cstdlib>
#include <mutex>
#include <vector>

#include "cuda/src/launch.h"
#include "device.h"
#include "native/src/xla_abi.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

Dimension threadIdx, blockIdx, blockDim, gridDim;
double* shared_memory;

namespace {

using ntkbatch::kWarp;
using ntkbatch::Launch;

enum Result { kSuccess, kInvalidValue, kNotFound, kDeadlock, kInvalidContext };
constexpr unsigned kThreadLimit = 1024, kSharedLimit = 48 << 10, kStackBytes = 1 << 17;

struct Fiber {
  void* jump[5];
  const void* stack;
  std::size_t stack_bytes;
  bool done;
};

struct Barrier {
  unsigned arrived, round;
};

std::mutex device;
Fiber host, fibers[kThreadLimit];
Barrier block_barrier, warp_barriers[kThreadLimit / kWarp];
std::uint64_t offered[kThreadLimit];
void (*kernel)(Launch);
const Launch* parameter;
unsigned launches;
bool progressed;
char the_stream, the_context;
thread_local int contexts;  // on this thread's stack of them

[[gnu::noinline, gnu::no_sanitize_address]] void jump_to(Fiber& fiber) {
  __builtin_longjmp(fiber.jump, 1);
}

[[gnu::noinline]] void change(Fiber& from, Fiber& to) {
  __sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_bytes);
  if (!__builtin_setjmp(from.jump)) jump_to(to);
  __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
}

void live() {
  __sanitizer_finish_switch_fiber(nullptr, &host.stack, &host.stack_bytes);
  for (Fiber& fiber = fibers[threadIdx.x];; fiber.done = progressed = true) {
    change(fiber, host);
    kernel(*parameter);
  }
}

// A new fiber, which waits for its first block.
void create(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  std::free(const_cast<void*>(fiber.stack));
  fiber.stack = context.uc_stack.ss_sp = std::malloc(kStackBytes);
  fiber.stack_bytes = context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, live, 0);
  fiber.done = true;
  __sanitizer_start_switch_fiber(nullptr, fiber.stack, fiber.stack_bytes);
  if (!__builtin_setjmp(host.jump)) setcontext(&context);
  __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
}

void wait(Barrier& barrier, unsigned threads) {
  const unsigned round = barrier.round;
  progressed = true;
  if (++barrier.arrived == threads) barrier = {0, round + 1};
  while (barrier.round == round) change(fibers[threadIdx.x], host);
}

Result run_block(unsigned shared_bytes) {
  std::vector<char> shared(shared_bytes, -1);
  shared_memory = reinterpret_cast<double*>(shared.data());
  block_barrier = {};
  for (Barrier& barrier : warp_barriers) barrier = {};
  for (unsigned i = 0; i < blockDim.x; ++i) fibers[i].done = false;
  for (unsigned left = blockDim.x; left;) {
    progressed = false;
    for (unsigned i = 0; i < blockDim.x; ++i) {
      threadIdx.x = (launches + blockIdx.x) % 2 ? blockDim.x - 1 - i : i;
      Fiber& fiber = fibers[threadIdx.x];
      if (!fiber.done) change(host, fiber), left -= fiber.done;
    }
    if (!progressed) return kDeadlock;
  }
  return kSuccess;
}

}  // namespace

void __syncthreads() { wait(block_barrier, blockDim.x); }

std::uint64_t exchange_in_warp(unsigned mask, std::uint64_t value, int apart) {
  if (~mask || apart >= kWarp) std::abort();
  Barrier& barrier = warp_barriers[threadIdx.x / kWarp];
  offered[threadIdx.x] = value;
  wait(barrier, kWarp);
  value = offered[threadIdx.x ^ apart];
  wait(barrier, kWarp);
  return value;
}

NTKBATCH_EXPORT int cuLibraryLoadData(void** module, const char* path, void*, void*, unsigned,
                                      void*, void*, unsigned) {
  return (*module = dlopen(path, RTLD_NOW)) ? kSuccess : kNotFound;
}

NTKBATCH_EXPORT int cuLibraryGetKernel(void** function, void* module, const char* name) {
  return (*function = dlsym(module, name)) ? kSuccess : kNotFound;
}

NTKBATCH_EXPORT int cuDeviceGet(int* device, int ordinal) {
  return (*device = ordinal) ? kInvalidValue : kSuccess;
}

NTKBATCH_EXPORT int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = &the_context;
  return device ? kInvalidValue : kSuccess;
}

NTKBATCH_EXPORT int cuStreamGetCtx(void* stream, void** context) {
  *context = &the_context;
  return stream == &the_stream ? kSuccess : kInvalidValue;
}

NTKBATCH_EXPORT int cuCtxPushCurrent_v2(void* context) {
  return context == &the_context && ++contexts ? kSuccess : kInvalidContext;
}

NTKBATCH_EXPORT int cuCtxPopCurrent_v2(void** context) {
  *context = &the_context;
  return contexts-- ? kSuccess : kInvalidContext;
}

NTKBATCH_EXPORT int cuKernelGetFunction(void** function, void* handle) {
  *function = handle;
  return contexts == 1 ? kSuccess : kInvalidContext;
}

NTKBATCH_EXPORT int cuLaunchKernel(void* function, unsigned blocks, unsigned y, unsigned z,
                                   unsigned threads, unsigned block_y, unsigned block_z,
                                   unsigned shared_bytes, void* stream, void** parameters, void**) {
  if (!blocks || blocks >> 31 || y * z * block_y * block_z != 1) return kInvalidValue;
  if (!threads || threads > ntkbatch::kMostThreads) return kInvalidValue;
  if (shared_bytes > kSharedLimit || stream != &the_stream) return kInvalidValue;
  std::lock_guard<std::mutex> lock(device);
  kernel = reinterpret_cast<void (*)(Launch)>(function);
  parameter = static_cast<const Launch*>(parameters[0]);
  gridDim.x = blocks, blockDim.x = threads, ++launches;
  // The host may be another thread each time, whose stack the first fiber learns.
  for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
    if (!threadIdx.x || !fibers[threadIdx.x].done) create(fibers[threadIdx.x]);
  }
  for (unsigned i = 0; i < blocks; ++i) {
    blockIdx.x = launches % 3 ? i : blocks - 1 - i;
    if (Result result = run_block(shared_bytes)) return result;
  }
  return kSuccess;
}

NTKBATCH_EXPORT int cuMemsetD8Async(void* to, unsigned char value, std::size_t bytes,
                                    void* stream) {
  if (contexts != 1) return kInvalidContext;
  std::memset(to, value, bytes);
  return stream == &the_stream ? kSuccess : kInvalidValue;
}

NTKBATCH_EXPORT int cuMemcpyDtoHAsync_v2(void* to, void* from, std::size_t bytes, void* stream) {
  if (contexts != 1) return kInvalidContext;
  std::memcpy(to, from, bytes);
  return stream == &the_stream ? kSuccess : kInvalidValue;
}

NTKBATCH_EXPORT int cuStreamSynchronize(void* stream) {
  return stream == &the_stream ? kSuccess : kInvalidValue;
}

NTKBATCH_EXPORT int cuGetErrorName(int error, const char** name) {
  static const char* const kNames[] = {"SUCCESS", "INVALID_VALUE", "NOT_FOUND", "DEADLOCK",
                                       "INVALID_CONTEXT"};
  *name = kNames[error];
  return kSuccess;
}

// XLA's CPU has no streams, so the package's handler is called through this one, which has. It also
// spoils the results and the scratch, as a GPU's memory holds whatever it last did.
namespace xla = ntkbatch::xla;
extern "C" {
__attribute__((visibility("default"))) xla::Error* (*real_handler)(xla::CallFrame*);
}

NTKBATCH_EXPORT xla::Error* emulated_handler(xla::CallFrame* frame) {
  if (frame->extension_start || frame->stage != xla::kExecuteStage) return real_handler(frame);
  xla::Api api = *frame->api;
  api.get_stream = [](xla::GetStream* request) -> xla::Error* {
    request->stream = &the_stream;
    return nullptr;
  };
  xla::CallFrame changed = *frame;
  changed.api = &api;
  for (int i = 0; i < frame->rets.size; ++i) {
    const xla::Buffer& result = *frame->rets.items[i];
    const int size = result.dtype == xla::kFloat64 ? 8 : result.dtype == xla::kFloat32 ? 4 : 1;
    if (count(result)) std::memset(result.data, -1, count(result) * size);
  }
  return real_handler(&changed);
}
