// What comes before and after the stages: coefficients, examples, the pairs of a batch, results.
#pragma once

#include "stages.cuh"

namespace ntkbatch {
namespace {

NTKBATCH_INLINE int thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

NTKBATCH_INLINE Window window_of(const Step& step) {
  bool own = true, same3 = true;
  for (const Slide& slide : step.slide) {
    own &= slide.size == 1 && slide.stride == 1;
    same3 &= slide.size == 3 && slide.stride == 1 && slide.before == 1 && !slide.wraps;
  }
  return own ? kOwnCell : same3 ? kSame3x3 : kAnyWindow;
}

NTKBATCH_INLINE bool have_one_shape(const Step& a, const Step& b) {
  return a.slide[0].out == b.slide[0].out && output_spacing(a, 0) == output_spacing(b, 0) &&
         a.slide[1].out == b.slide[1].out && output_spacing(a, 1) == output_spacing(b, 1);
}

// One thread.
template <class T>
NTKBATCH_INLINE void prepare_call(const Launch& launch) {
  const Header* header = launch.header;
  auto* factors = static_cast<Factors<T>*>(launch.factors);
  T* faults = static_cast<T*>(launch.faults);
  if (launch.narrow) {
    prepare(header, static_cast<const float*>(launch.coefficients), factors, faults);
  } else if constexpr (Number<T>::kIsDouble) {
    prepare(header, static_cast<const double*>(launch.coefficients), factors, faults);
  }
  const Step* steps = steps_of(header);
  for (int s = header->steps - 1, end = header->steps; s >= 0; --s) {
    if (s + 1 < end && !have_one_shape(steps[s], steps[s + 1])) end = s + 1;
    launch.readings[s] = {window_of(steps[s]), end};
  }
  for (int pass = kPairs; pass <= kSelves; ++pass) {
    Index place = 0;
    for (int s = 0; s < header->stages; ++s) {
      const Stage& stage = stages_of(header)[s];
      Outlet& outlet = launch.outlets[pass * header->stages + s];
      outlet.place = place,
      place += sums_of(stage, Pass(pass), pass == kPairs && header->wants_ntk);
      for (int axis = 0; axis < 2 && stage.sink == kPool; ++axis) {
        outlet.stride[axis] = Divisor::of(stage.pool[axis].stride);
        outlet.spacing[axis] = Divisor::of((&stage)[1].spacing[axis]);
      }
    }
  }
}

// A warp for each of the columns: starts its table.
template <class T>
NTKBATCH_INLINE void fill_tables(const Launch& launch) {
  const int example = thread_number() / kWarp, lane = threadIdx.x % kWarp;
  if (example >= launch.columns.count) return;
  const int values = values_of(launch.header), channels = launch.header->channels;
  T* table = static_cast<T*>(launch.columns.tables) + Index{example} * launch.header->table;
  Pack<T> peak = T(0), fault = T(0);
  const int features = features_of(launch.header);
  for (int i = lane; i < features; i += kWarp) {
    const Index at = Index{example} * features + i;
    const T value = launch.narrow ? static_cast<const float*>(launch.columns.x)[at]
                                  : static_cast<const T*>(launch.columns.x)[at];
    if (i >= values) {  // A mask's factor.
      table[kInputPlace + i] = value;
      continue;
    }
    table[kInputPlace + i % channels * (values / channels) + i / channels] = value;
    peak = max(abs(Pack<T>(value)), peak), fault += value * T(0);
  }
  for (int apart = kWarp / 2; apart; apart /= 2) {
    peak = max(peak, Pack<T>(__shfl_xor_sync(~0u, peak.v, apart)));
  }
  const T faults = warp_sum(fault.v);
  if (lane) return;
  table[kPeakPlace] = peak.v + faults, table[kNumberPlace] = launch.columns.first + example;
}

NTKBATCH_INLINE int* numbers_of(Doubts* doubts) { return reinterpret_cast<int*>(doubts + 1); }

// A warp for each pair of the batch: finds its examples, and compares them.
template <class T, bool Ntk>
NTKBATCH_INLINE void choose_pairs(const Launch& launch) {
  const int pair = thread_number() / kWarp, lane = threadIdx.x % kWarp;
  if (pair >= launch.pairs) return;
  int number = launch.first_pair + pair;
  const int count = launch.columns.count;
  if (launch.pairing == kDoubtfulPairs) number = numbers_of(launch.doubts)[number];
  PairState state{number / count, number % count, true, false};
  if (launch.pairing == kEachWithItself) state.row = state.column;
  if (launch.pairing ==
      kUpperTriangle) {  // Rows i and count - 1 - i have count + 1 pairs together.
    const int i = number / (count + 1), j = number % (count + 1);
    state.row = j < count - i ? i : count - 1 - i, state.column = j < count - i ? i + j : j - 1;
  }
  if (Ntk) {
    const auto table = tables_of<T>(launch, state.row, state.column);
    const NearMultiple<T> multiple(table);
    int unequal = 0, far = !(multiple.slack.v > 0);
    const int values = values_of(launch.header), features = features_of(launch.header);
    for (int i = lane; i < features; i += kWarp) {
      const Pack<T> a = table.load1(kInputPlace + i), b = table.load2(kInputPlace + i);
      unequal |= a.v != b.v, far |= i < values && !(multiple.excess(a, b).v < 0);
      if (unequal && far) break;
    }
    state.differ = warp_sum(unequal), state.near_multiple = !warp_sum(far);
  }
  if (!lane) launch.states[pair] = state;
}

// A thread for each pair of the batch.
template <class T, bool Ntk>
NTKBATCH_INLINE void write_results(const Launch& launch) {
  const int pair = thread_number();
  if (pair >= launch.pairs) return;
  const Header& header = *launch.header;
  const PairState state = launch.states[pair];
  const auto table = tables_of<T>(launch, state.row, state.column);
  const T fault = table.load1(kPeakPlace).v * T(0) + table.load2(kPeakPlace).v * T(0);
  const Index i = header.job == kVariances ? 0 : launch.rows.first + state.row;
  const Index j = launch.columns.first + state.column;
  auto write = [&](void* results, int output, T value) NTKBATCH_ALWAYS {
    auto store = [&](auto* matrices) NTKBATCH_ALWAYS {
      matrices[(output * launch.n1 + i) * launch.n2 + j] = value;
      if (header.job == kTriangle) matrices[(output * launch.n1 + j) * launch.n2 + i] = value;
    };
    if (results)
      launch.narrow ? store(static_cast<float*>(results)) : store(static_cast<T*>(results));
  };

  bool doubtful = state.near_multiple;
  for (int s = 0; s < header.stages; ++s) {
    const Stage& stage = stages_of(&header)[s];
    const double* sums = launch.sums + pair * launch.sums_each + launch.outlets[s].place;
    if (s + 1 < header.stages && (&stage)[1].output == stage.output) {
      if (!Ntk || !(sums[kMargin] < 0)) continue;
      const auto* factors = static_cast<const Factors<T>*>(launch.factors);
      const Pack<T> differ = differ_at(header, (&stage)[1], factors, table, Pack<T>(state.differ));
      if (differ.v > 0) doubtful |= has_relu(header, stage.end_step);
      continue;
    }
    const T spoilt = fault + static_cast<const T*>(launch.faults)[stage.output];
    write(launch.nngp, stage.output, T(sums[kSumK]) + spoilt);
    if (Ntk) write(launch.ntk, stage.output, T(sums[kSumT]) + spoilt);
  }
  if (!Number<T>::kIsDouble && doubtful && launch.doubts) {
    const int place = atomicAdd(&launch.doubts->count, 1);
    numbers_of(launch.doubts)[place] = state.row * launch.columns.count + state.column;
  }
}

}  // namespace
}  // namespace ntkbatch
