// One fold of one pair through joined stages: from the input or the last sums, to the next sums.
#pragma once

#include "canvas.cuh"

namespace ntkbatch {
namespace {

// The sum over each run of `width` lanes, in the first of them. The whole warp must call it.
template <class T>
NTKBATCH_INLINE T warp_sum(T value, int width = kWarp) {
  for (int apart = width / 2; apart; apart /= 2) value += __shfl_xor_sync(~0u, value, apart);
  return value;
}

template <class T>
NTKBATCH_INLINE Tables<T, false> tables_of(const Launch& launch, int row, int column) {
  const Index size = launch.header->table;
  return {static_cast<const T*>(launch.rows.tables) + row * size,
          static_cast<const Pack<T>*>(launch.columns.tables) + column * size};
}

template <class T>
NTKBATCH_INLINE Total<T> total_of(const double* sums) {
  const T k = sums[kSumK] + sums[kSumLow];
  return {k, T((sums[kSumK] - k) + sums[kSumLow]), T(sums[kSumG]), T(sums[kSumT])};
}

// The cells of the next stage's input that a pool adds two positions to, along one axis.
struct Pooling {
  Slide slide;
  Layout<int> layout;
  Divisor stride, spacing;

  NTKBATCH_INLINE Pooling(const Stage& stage, const Outlet& outlet, Pass pass, int axis)
      : slide(stage.pool[axis]),
        layout((&stage)[1], pass, axis),
        stride(outlet.stride[axis]),
        spacing(outlet.spacing[axis]) {}

  template <class Visit>
  NTKBATCH_INLINE void each_cell(const Piece& piece, int cell, const Visit& visit) const {
    const int p1 = piece.position1(cell) + slide.before, p2 = piece.position2(cell) + slide.before;
    auto take = [&](int i, int j) NTKBATCH_ALWAYS {
      const int apart = i < j ? j - i : i - j, index = spacing.into(apart);
      if (index > layout.reach || index * layout.spacing != apart) return;
      visit(layout.start(i < j ? index : -index) + (i < j ? i : j));
    };
    if (slide.size == slide.stride) {  // As is usual, a position is in one window at most.
      const int i = stride.into(p1), j = stride.into(p2);
      if (i < slide.out && j < slide.out) take(i, j);
      return;
    }
    const int first2 = first_window(p2), end1 = end_window(p1), end2 = end_window(p2);
    NTKBATCH_ROLLED for (int i = first_window(p1); i < end1; ++i) {
      NTKBATCH_ROLLED for (int j = first2; j < end2; ++j) take(i, j);
    }
  }

 private:
  NTKBATCH_INLINE int first_window(int p) const {
    return p < slide.size ? 0 : stride.into(p - slide.size) + 1;
  }
  NTKBATCH_INLINE int end_window(int p) const {
    const int end = stride.into(p) + 1;
    return end < slide.out ? end : slide.out;
  }
};

template <class T, bool Ntk, int Rows>
class Stages {
  using V = Pack<T>;
  using One = Cell<T, Ntk>;
  static constexpr int kKept = 1 + Ntk;

 public:
  // `task` numbers the folds of the launch's pairs. Past the last, a group only keeps step.
  NTKBATCH_INLINE Stages(const Launch& launch, Canvas<T, Ntk, Rows>& canvas, unsigned task)
      : launch_(launch), canvas_(canvas), stages_(stages_of(launch.header)) {
    is_live_ = task < unsigned(launch.pairs) * launch.folds;
    const unsigned pair = is_live_ ? task / launch.folds : 0;
    const unsigned fold = launch.first_fold + (is_live_ ? task - pair * launch.folds : 0);
    const Folds down(stages_[launch.stage], launch.pass, 0);
    const Folds across(stages_[launch.stage], launch.pass, 1);
    folds_[0] = down[fold / across.count()], folds_[1] = across[fold % across.count()];
    const PairState state = launch.states[pair];
    table_ = tables_of<T>(launch, state.row, state.column), differ_ = T(state.differ);
    record_ = !Ntk && launch.records ? const_cast<V*>(table_.second) : nullptr;
    pair_ = pair;
  }

  NTKBATCH_INLINE void run() {
    if (is_live_) load(launch_.stage);
    __syncthreads();
    const Step* steps = steps_of(launch_.header);
    const auto* factors = static_cast<const Factors<T>*>(launch_.factors);
    int s = launch_.stage;
    do {
      const Stage& stage = stages_[s];
      const bool runs = reaches(stage.reach[launch_.pass]);
      const bool sinks = reaches(stage.own_reach[launch_.pass]);
      for (int i = stage.first_step, end; i < stage.end_step; i = end) {
        const bool is_shared = i < stage.tail_step;
        end = least(launch_.readings[i].run_end, is_shared ? stage.tail_step : stage.end_step);
        canvas_.run(steps + i, launch_.readings + i, factors + i, end - i, folds_,
                    is_shared ? runs : sinks, table_, record_);
      }
      const Line y(sinks ? stage.pool[0].in : 0, folds_[0], 1), x(stage.pool[1].in, folds_[1], 1);
      stage.sink == kPool ? pool(stage, outlet_of(s), y, x)
                          : add_up(stage, outlet_of(s), y, x, sinks);
    } while ((s = stages_[s].next));
  }

 private:
  // Found anew each time, as the steps have no registers to spare.
  NTKBATCH_INLINE const Outlet& outlet_of(int s) const {
    return launch_.outlets[launch_.pass * launch_.header->stages + s];
  }
  NTKBATCH_INLINE double* sums_at(const Outlet& outlet) const {
    return launch_.sums + pair_ * launch_.sums_each + outlet.place;
  }

  NTKBATCH_INLINE bool reaches(const std::int32_t* reach) const {
    return is_live_ && folds_[0].reaches(reach[0]) && folds_[1].reaches(reach[1]);
  }

  NTKBATCH_INLINE void load(int s) {
    const Stage& stage = stages_[s];
    const Line y(stage.in[0], folds_[0], stage.spacing[0]);
    const Line x(stage.in[1], folds_[1], stage.spacing[1]);
    if (s == 0) {
      return canvas_.each_strip(y, x, stage.in[1], [&](const Strip<Rows>& strip) NTKBATCH_ALWAYS {
        load_input(strip, stage.in[0] * stage.in[1]);
      });
    }
    const auto* factors = static_cast<const Factors<T>*>(launch_.factors);
    if (Ntk) differ_ = differ_at(*launch_.header, stage, factors, table_, differ_);
    V margin = T(0);
    canvas_.each_column(x, [&](int column) NTKBATCH_ALWAYS {
      const Piece h = x.at(column);
      canvas_.each_row(y, [&](int row) NTKBATCH_ALWAYS {
        const Piece v = y.at(row);
        const int pixel1 = v.position1(row) * stage.in[1] + h.position1(column);
        const int pixel2 = v.position2(row) * stage.in[1] + h.position2(column);
        One& cell = canvas_.at(0, row, column);
        if (stages_[s - 1].sink == kPool) {
          cell = pooled_cell(s, v, row, h, column, pixel1, pixel2, margin);
        } else {
          const Total<T> total = total_of<T>(sums_at(outlet_of(s - 1)));
          cell = mean_cell<Ntk>(stage, total, table_, differ_, record_, margin);
        }
      });
    });
    if (Ntk && margin.v != 0) atomicAdd(sums_at(outlet_of(s - 1)) + kMargin, double(margin.v));
  }

  // A table holds its example as (channels, pixels).
  NTKBATCH_INLINE void load_input(const Strip<Rows>& strip, int pixels) const {
    constexpr int kDepth = 64;  // Short sums round less.
    const int channels = launch_.header->channels;
    const T scale = T(1) / channels;
    One* cells = &canvas_.at(0, strip.row, strip.column);
    NTKBATCH_ROLLED for (int first = 0; first < channels; first += kDepth) {
      V product[Rows] = {}, square[Rows] = {};
      NTKBATCH_ROLLED for (int c = first; c < first + kDepth && c < channels; ++c) {
        const auto plane = table_.at(kInputPlace + c * pixels, kInputPlace + c * pixels);
        NTKBATCH_UNROLL for (int r = 0; r < Rows; ++r) {
          const V a = strip.of_row(plane, r).load1(0), b = strip.of_row(plane, r).load2(0);
          product[r] = fma(a, b, product[r]), square[r] = fma(a - b, a - b, square[r]);
        }
      }
      NTKBATCH_UNROLL for (int r = 0; r < Rows; ++r) {
        One cell = One::padding(0);
        if (Ntk) cell.part[One::kG] = square[r] * (scale / 2);
        cell.part[One::kK] = product[r] * scale;
        cells[r] = first ? cells[r] + cell : cell;
      }
    }
  }

  NTKBATCH_INLINE One pooled_cell(int s, const Piece& v, int row, const Piece& h, int column,
                                  int pixel1, int pixel2, V& margin) const {
    const Stage &stage = stages_[s], &before = stages_[s - 1];
    const Outlet& outlet = outlet_of(s - 1);
    T taps = 1;
    auto index = [&](int axis, const Piece& piece, int cell) NTKBATCH_ALWAYS {
      const Slide& slide = before.pool[axis];
      taps *= before.normalize_edges ? T(int(taps_inside(slide, piece.position1(cell)))) *
                                           int(taps_inside(slide, piece.position2(cell)))
                                     : T(slide.size) * slide.size;
      const int steps = outlet.spacing[axis].into(piece.offset < 0 ? -piece.offset : piece.offset);
      const Layout<int> layout(stage, launch_.pass, axis);
      return layout.start(piece.offset < 0 ? -steps : steps) + cell - piece.start;
    };
    const Index width = Layout<int>(stage, launch_.pass, 1).length();
    const Index place = index(0, v, row) * width + index(1, h, column);
    const double* sum = sums_at(outlet) + kPooledSums + place * kKept;
    const T share = 1 / taps;
    const V k = T(sum[0]) * share;
    One cell = One::padding(1);
    if (Ntk) cell.part[One::kT] = T(sum[kKept - 1]) * share;
    if (Ntk && stage.variances >= 0) {
      const bool is_zero = !v.offset && !h.offset;
      const auto q = table_.at(stage.variances + pixel1, stage.variances + pixel2);
      const V g = pooled_gap(k, q.load1(0), q.load2(0), is_zero ? differ_ : V(1));
      if (is_zero) margin += g - k * T(kLeastGap);
      cell.part[One::kG] = g;
    }
    if (record_ && stage.variances >= 0) record_[stage.variances + pixel1] = k;
    cell.part[One::kK] = k;
    return cell;
  }

  NTKBATCH_INLINE void pool(const Stage& stage, const Outlet& outlet, const Line& y,
                            const Line& x) const {
    const Pooling down(stage, outlet, launch_.pass, 0), across(stage, outlet, launch_.pass, 1);
    const int width = across.layout.length() * kKept;
    canvas_.each_column(x, [&](int column) NTKBATCH_ALWAYS {
      across.each_cell(x.at(column), column, [&](int j) NTKBATCH_ALWAYS {
        double* sums = sums_at(outlet) + kPooledSums + j * kKept;
        canvas_.each_row(y, [&](int row) NTKBATCH_ALWAYS {
          const One cell = canvas_.at(stage.result, row, column);
          down.each_cell(y.at(row), row, [&](int i) NTKBATCH_ALWAYS {
            double* to = sums + Index{i} * width;
            atomicAdd(to, double(cell.part[One::kK].v));
            if (Ntk) atomicAdd(to + 1, double(cell.part[One::kT].v));
          });
        });
      });
    });
  }

  NTKBATCH_INLINE void add_up(const Stage& stage, const Outlet& outlet, const Line& y,
                              const Line& x, bool sinks) const {
    const std::int32_t* reach = stage.own_reach[launch_.pass];
    Total<T> own;
    canvas_.each_column(x, [&](int column) NTKBATCH_ALWAYS {
      if (magnitude(x.at(column).offset) > reach[1]) return;
      canvas_.each_row(y, [&](int row) NTKBATCH_ALWAYS {
        if (magnitude(y.at(row).offset) > reach[0]) return;
        const One cell = canvas_.at(stage.result, row, column);
        own += {cell.part[One::kK], T(0), cell.part[One::kG], cell.part[One::kT]};
      });
    });
    const int size = 1 << (launch_.groups.across_bits + launch_.groups.down_bits);
    const int width = size < kWarp ? size : kWarp;
    for (int apart = width / 2; apart; apart /= 2) {
      auto other = [&](const V& value) { return V(__shfl_xor_sync(~0u, value.v, apart)); };
      own += {other(own.k), other(own.k_low), Ntk ? other(own.g) : T(0), Ntk ? other(own.t) : T(0)};
    }
    if (!sinks || threadIdx.x & (width - 1)) return;
    double* sums = sums_at(outlet);
    Total<double> total{atomicAdd(sums + kSumK, double(own.k.v))};
    total += {own.k.v, own.k_low.v};  // That addition again, for what it rounded away.
    atomicAdd(sums + kSumLow, total.k_low.v);
    if (Ntk) atomicAdd(sums + kSumG, double(own.g.v)), atomicAdd(sums + kSumT, double(own.t.v));
  }

  const Launch& launch_;
  Canvas<T, Ntk, Rows>& canvas_;
  const Stage* stages_;
  bool is_live_;
  Fold folds_[2];
  Tables<T, false> table_;
  V differ_;
  V* record_;
  unsigned pair_;
};

template <class T, bool Ntk, int Rows>
NTKBATCH_INLINE void run_stages(const Launch& launch, void* shared) {
  Canvas<T, Ntk, Rows> canvas(launch.groups, static_cast<Cell<T, Ntk>*>(shared));
  const int bits = launch.groups.across_bits + launch.groups.down_bits;
  const unsigned groups = blockDim.x >> bits, tasks = unsigned(launch.pairs) * launch.folds;
  for (unsigned first = blockIdx.x * groups; first < tasks; first += gridDim.x * groups) {
    Stages<T, Ntk, Rows>(launch, canvas, first + (threadIdx.x >> bits)).run();
  }
}

}  // namespace
}  // namespace ntkbatch
