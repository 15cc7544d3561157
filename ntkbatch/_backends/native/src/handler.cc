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

Resources resources_of(const Kernels& kernels, const Call& call, bool backward) {
  return (backward ? kernels.backward_resources : kernels.resources)(call);
}

// The scratch that follows the kernels': sums for the coefficients' gradient, then the units'.
Index sums_bytes(const Call& call, bool backward) {
  return backward ? call.set_size * sizeof(double) : 0;
}

Index spare_bytes(const Call& call, const UnitTable& table, bool is_double, Index features,
                  bool backward) {
  return sums_bytes(call, backward) + (is_double
                                           ? Units<double>(table, features).scratch_bytes(call)
                                           : Units<float>(table, features).scratch_bytes(call));
}

void* unless_empty(const xla::Buffer& buffer) { return count(buffer) ? buffer.data : nullptr; }

// (schedule, coefficients, x1, x2, units) -> (nngp, ntk, scratch).
template <class T>
void run_forward(const xla::CallFrame& frame, const Kernels& kernels, Call& call, Units<T>& units,
                 char* spare, Team* team) {
  const xla::Buffer &nngp = *frame.rets.items[0], &ntk = *frame.rets.items[1];
  call.nngp = nngp.data, call.ntk = ntk.data;
  prefer_large_pages(nngp.data, count(nngp) * sizeof(T));
  prefer_large_pages(ntk.data, count(ntk) * sizeof(T));
  units.apply(call, spare);
  kernels.run(call, team);
}

// The same operands, the cotangents of the NNGP and the NTK, and `Gradients::of_parameters`
// -> (the gradients of the coefficients, of x1 and of x2, scratch).
template <class T>
void run_backward(const xla::CallFrame& frame, const Kernels& kernels, Call& call, Units<T>& units,
                  char* spare, Team* team) {
  auto results = frame.rets.items;
  call.nngp = unless_empty(*frame.args.items[5]), call.ntk = unless_empty(*frame.args.items[6]);
  const Gradients gradients{reinterpret_cast<double*>(spare), unless_empty(*results[1]),
                            unless_empty(*results[2]),
                            *static_cast<bool*>(frame.args.items[7]->data)};
  std::fill_n(gradients.coefficients, call.set_size, 0);
  for (int i : {1, 2}) std::fill_n(static_cast<T*>(results[i]->data), count(*results[i]), 0);
  const T* given = static_cast<const T*>(call.coefficients);
  units.apply(call, spare + sums_bytes(call, true));
  kernels.run_backward(call, gradients, team);
  units.pull_back(call, given, gradients);
  std::copy_n(gradients.coefficients, call.set_size, static_cast<T*>(results[0]->data));
}

// Either of those, by the number of operands. Returns any fault.
const char* execute(const xla::CallFrame& frame) {
  const bool backward = frame.args.size == 8;
  if ((!backward && frame.args.size != 5) || frame.rets.size != 3 + backward) {
    return "ntkbatch: wrong number of buffers";
  }
  const xla::Buffer &schedule = *frame.args.items[0], &coefficients = *frame.args.items[1];
  const xla::Buffer &x1 = *frame.args.items[2], &x2 = *frame.args.items[3];
  const xla::Buffer& scratch = *frame.rets.items[frame.rets.size - 1];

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
            nullptr,
            nullptr,
            scratch.data};
  Resources resources = kernels ? resources_of(kernels[is_double], call, backward) : Resources{};
  const auto& table = *static_cast<const UnitTable*>(frame.args.items[4]->data);
  const Index features = x1.dims[1],
              extra = spare_bytes(call, table, is_double, features, backward);
  if (!kernels || resources.scratch_bytes + extra > count(scratch)) {
    return "ntkbatch: this program was traced for another processor. Trace it again here.";
  }

  prefer_large_pages(scratch.data, resources.scratch_bytes);
  FlushSubnormals flush;
  PoolTeam team(frame, resources.workers);
  char* spare = static_cast<char*>(scratch.data) + resources.scratch_bytes;
  auto run = [&](auto number) {
    using T = decltype(number);
    Units<T> units(table, features);
    (backward ? run_backward<T> : run_forward<T>)(frame, kernels[is_double], call, units, spare,
                                                  &team);
  };
  is_double ? run(double()) : run(float());
  return nullptr;
}

}  // namespace

// Raised whenever call.h changes; library.py refuses a library with another number.
NTKBATCH_EXPORT int ntkbatch_interface() { return 8; }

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
                                             int is_double, int backward, Index sets,
                                             Index set_size, Index n1, Index n2, Index features) {
  Call call{};
  call.header = header, call.sets = sets, call.set_size = set_size, call.n1 = n1, call.n2 = n2;
  const Kernels& kernels = instruction_set(header->instruction_set).kernels[is_double];
  return resources_of(kernels, call, backward).scratch_bytes +
         spare_bytes(call, *table, is_double, features, backward);
}

NTKBATCH_EXPORT xla::Error* ntkbatch_handler(xla::CallFrame* frame) {
  return xla::answer(frame, execute);
}

}  // namespace ntkbatch
