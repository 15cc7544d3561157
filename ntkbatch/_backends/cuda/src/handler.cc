// The library's entry points for GPUs. This is host code, which a C++ compiler builds.
#include "../../native/src/xla_abi.h"
#include "launcher.h"

namespace ntkbatch {
namespace {

// (schedule, coefficients, x1, x2) -> (nngp, ntk, scratch). The schedule is an attribute too, which
// the host can read. Returns any fault.
const char* execute(const xla::CallFrame& frame) {
  constexpr const char* kMisfit = "ntkbatch: this program is from another version. Trace it again.";
  if (frame.args.size != 4 || frame.rets.size != 3) return kMisfit;
  if (frame.attrs.size != 1 || frame.attrs.types[0] != xla::kArray) return kMisfit;
  const auto& schedule = *static_cast<const xla::Array*>(frame.attrs.items[0]);
  const auto* header = static_cast<const Header*>(schedule.data);
  if (schedule.dtype != xla::kInt32 || !is_whole(header, schedule.size)) return kMisfit;

  const xla::Buffer &coefficients = *frame.args.items[1], &scratch = *frame.rets.items[2];
  const xla::Buffer &x1 = *frame.args.items[2], &x2 = *frame.args.items[3];
  const bool narrow = x1.dtype == xla::kFloat32;
  const Call call{header,
                  x1.dims[0],
                  x2.dims[0],
                  coefficients.dims[0],
                  coefficients.dims[1],
                  coefficients.data,
                  x1.data,
                  x2.data,
                  frame.rets.items[0]->data,
                  frame.rets.items[1]->data,
                  scratch.data};
  if (scratch_bytes(call, narrow) > count(scratch)) return kMisfit;

  xla::GetStream request{sizeof request, nullptr, frame.ctx, nullptr};
  if (xla::Error* error = frame.api->get_stream(&request)) {
    xla::DestroyError destroy{sizeof destroy, nullptr, error};
    frame.api->destroy_error(&destroy);
    return "ntkbatch: XLA gave the CUDA kernels no stream. Pass backend=\"xla\".";
  }
  Stream stream(request.stream, listed_in(*header));
  run_call(call, narrow, stream, static_cast<const Header*>(frame.args.items[0]->data));
  return stream.fault();
}

}  // namespace

// Writes (is_double, ntk, listed) for each variant that a call launches, and returns their number.
NTKBATCH_EXPORT int ntkbatch_cuda_variants(const Header* header, int is_double,
                                           std::uint32_t (*variants)[3]) {
  int count = 0;
  for (int wide = is_double; wide <= (is_double || may_redo(*header, true)); ++wide) {
    for (int ntk = 0; ntk <= header->wants_ntk; ++ntk, ++count) {
      variants[count][0] = wide, variants[count][1] = ntk, variants[count][2] = listed_in(*header);
    }
  }
  return count;
}

// `pointers` are a `Driver`, and then the variant's kernels.
NTKBATCH_EXPORT void ntkbatch_cuda_add(int is_double, int ntk, std::uint32_t listed,
                                       void* const* pointers) {
  auto* module = new Module{{}, {}, bool(is_double), bool(ntk), listed, modules.load()};
  __builtin_memcpy(&module->driver, pointers, sizeof(Driver));
  __builtin_memcpy(module->kernels, pointers + sizeof(Driver) / sizeof(void*),
                   sizeof module->kernels);
  while (!modules.compare_exchange_weak(module->next, module)) continue;
}

NTKBATCH_EXPORT Index ntkbatch_cuda_scratch_bytes(const Header* header, int is_double, Index n1,
                                                  Index n2) {
  Call call{};
  call.header = header, call.n1 = n1, call.n2 = n2;
  return scratch_bytes(call, !is_double);
}

NTKBATCH_EXPORT xla::Error* ntkbatch_cuda_handler(xla::CallFrame* frame) {
  return xla::answer(frame, execute);
}

}  // namespace ntkbatch
