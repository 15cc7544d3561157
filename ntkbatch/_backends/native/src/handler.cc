// The library's entry points. Compiled for the baseline, so that it runs on any processor.
#include "activations.h"
#include "call.h"
#include "team.h"
#include "units.h"
#include "xla_abi.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace ntkbatch {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// The sets that this processor runs, fastest first; nulls past the last.
InstructionSet instruction_set(int index) {
#if defined(NTKBATCH_X86)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
  if (avx512 && index-- == 0) return {"avx512", kernels_avx512};
  if (avx2 && index-- == 0) return {"avx2", kernels_avx2};
#elif defined(NTKBATCH_NEON)
  if (index-- == 0) return {"neon", kernels_neon};
#endif
  if (index == 0) return {"baseline", kernels_baseline};
  return {nullptr, nullptr};
}

struct ActivationEntry {
  const char* name;
  int counts[3];
};

template <class... Listed>
ActivationEntry activation_entry(unsigned index, List<Listed...>) {
  const ActivationEntry entries[] = {
      {Listed::kName, {Listed::kParameters, Listed::kColumns, Listed::kSensitivity}}...};
  return index < sizeof...(Listed) ? entries[index] : ActivationEntry{};
}

// A large buffer is fresh memory, and faulting it in by small pages can outlast the arithmetic.
void prefer_large_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kPage = 2 << 20;
  std::uintptr_t address = reinterpret_cast<std::uintptr_t>(data);
  std::uintptr_t first = (address + kPage - 1) & ~(kPage - 1);
  std::uintptr_t end = (address + bytes) & ~(kPage - 1);
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

Index unit_bytes(const Call& call, const UnitTable& table, bool is_double, Index features) {
  return is_double ? Units<double>(table, features).scratch_bytes(call)
                   : Units<float>(table, features).scratch_bytes(call);
}

// (schedule, coefficients, x1, x2, units) -> (nngp, ntk, scratch). Returns any fault.
const char* execute(const xla::CallFrame& frame) {
  if (frame.args.size != 5 || frame.rets.size != 3) return "ntkbatch: wrong number of buffers";
  const xla::Buffer &schedule = *frame.args.items[0], &coefficients = *frame.args.items[1];
  const xla::Buffer &x1 = *frame.args.items[2], &x2 = *frame.args.items[3];
  const xla::Buffer &nngp = *frame.rets.items[0], &ntk = *frame.rets.items[1];
  const xla::Buffer& scratch = *frame.rets.items[2];

  const auto* header = static_cast<const Header*>(schedule.data);
  if (schedule.dtype != xla::kInt32 || !is_whole(header, count(schedule))) {
    return "ntkbatch: the native library is from another version. Install ntkbatch again.";
  }
  bool is_double = x1.dtype == xla::kFloat64;
  if ((!is_double && x1.dtype != xla::kFloat32) || x2.dtype != x1.dtype ||
      coefficients.dtype != x1.dtype || coefficients.rank != 2 || x1.rank != 2 || x2.rank != 2) {
    return "ntkbatch: operands must be matrices, all float32 or all float64";
  }
  const Kernels* kernels = instruction_set(header->instruction_set).kernels;
  Call call{header,
            x1.dims[0],
            x2.dims[0],
            coefficients.dims[0],
            coefficients.dims[1],
            coefficients.data,
            x1.data,
            x2.data,
            nngp.data,
            ntk.data,
            scratch.data};
  Resources resources = kernels ? kernels[is_double].resources(call) : Resources{};
  const auto& table = *static_cast<const UnitTable*>(frame.args.items[4]->data);
  Index features = x1.dims[1], extra = unit_bytes(call, table, is_double, features);
  if (!kernels || resources.scratch_bytes + extra > count(scratch)) {
    return "ntkbatch: this program was traced for another processor. Trace it again here.";
  }

  prefer_large_pages(nngp.data, count(nngp) * (is_double ? 8 : 4));
  prefer_large_pages(ntk.data, count(ntk) * (is_double ? 8 : 4));
  prefer_large_pages(scratch.data, resources.scratch_bytes);
  FlushSubnormals flush;
  char* spare = static_cast<char*>(scratch.data) + resources.scratch_bytes;
  if (is_double) {
    Units<double>(table, features).apply(call, spare);
  } else {
    Units<float>(table, features).apply(call, spare);
  }
  PoolTeam team(frame, resources.workers);
  kernels[is_double].run(call, &team);
  return nullptr;
}

}  // namespace

// Raised whenever call.h changes; library.py refuses a library with another number.
NTKBATCH_EXPORT int ntkbatch_interface() { return 7; }

NTKBATCH_EXPORT const char* ntkbatch_instruction_set(int index) {
  return instruction_set(index).name;
}

// The name of one of `Activations`, or null past the last; its parameters, columns and sensitivity.
NTKBATCH_EXPORT const char* ntkbatch_activation(int index, int* counts) {
  ActivationEntry entry = activation_entry(index, Activations());
  for (int i = 0; i < 3; ++i) counts[i] = entry.counts[i];
  return entry.name;
}

NTKBATCH_EXPORT int ntkbatch_lanes(int index, int is_double) {
  return instruction_set(index).kernels[is_double].lanes;
}

NTKBATCH_EXPORT Index ntkbatch_scratch_bytes(const Header* header, const UnitTable* table,
                                             int is_double, Index sets, Index set_size, Index n1,
                                             Index n2, Index features) {
  Call call{};
  call.header = header, call.sets = sets, call.set_size = set_size, call.n1 = n1, call.n2 = n2;
  const Kernels& kernels = instruction_set(header->instruction_set).kernels[is_double];
  return kernels.resources(call).scratch_bytes + unit_bytes(call, *table, is_double, features);
}

NTKBATCH_EXPORT xla::Error* ntkbatch_handler(xla::CallFrame* frame) {
  return xla::answer(frame, execute);
}

}  // namespace ntkbatch
