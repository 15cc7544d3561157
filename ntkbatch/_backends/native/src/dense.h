// Networks with no spatial axes: a blocked matrix product, with every layer applied to each tile
// while it is still in the first-level cache.
#pragma once

#include "dense_steps.h"
#include "workspace.h"

namespace ntkbatch {
namespace {

template <class T>
class Dense {
 protected:
  using V = Pack<T>;
  static constexpr int kL = kLanes<T>;
  // A tile is kRows examples by a strip of kWide vectors; kTall of its rows fit the registers.
  static constexpr int kRows = 48, kTall = 6, kWide = kRegisters / 8, kStrip = kWide * kL;
  // Products are summed this many at a time: short sums round less, and their operands stay cached.
  static constexpr Index kDepth = 128;
  static constexpr Index kPanelBytes = 1 << 21;

  struct Worker {
    V *gram, *near, *far;  // (kRows, kWide): K, and the squared chords to x2 and to -x2
    V *nngp, *ntk;         // (outputs, kRows, kWide)
    V* row_tables;         // (kRows / kL, table)
    V* variances;          // (buffers)
    DenseState<T, kWide>* states;
    T* row_variances;
  };

 public:
  explicit Dense(const Call& call)
      : call_(call),
        header_(*call.header),
        sides_(call),
        arena_(call.scratch),
        features_(header_.channels),
        table_(most(header_.table, 1)) {
    Index vectors = ceil_div(sides_.n_columns, kL);
    sets_ = clamp(kPanelBytes / 4 / (table_ * kWide * sizeof(V)), 1, call.sets);
    Index strip_bytes = (features_ + sets_ * table_) * kWide * sizeof(V);
    strips_ = clamp(kPanelBytes / strip_bytes, 1, least(ceil_div(vectors, kWide), 16));
    wide_ = least(vectors, kWide);
    // Columns that don't fill a vector lie close, or a few long examples would take a vector's
    // worth of memory. The spare lanes then read the next feature's values, and are never written.
    pitch_ = sides_.n_columns < kL ? sides_.n_columns : wide_ * kL;
    tall_ = least(kRows, ceil_div(sides_.n_rows, kTall) * kTall);
    tile_ = tall_ * kWide;

    double steps = features_ / 16.0 + double(call.sets) * header_.steps;
    Index tiles = ceil_div(sides_.n_rows, kRows) * strips_;
    workers_ = workers_for(header_, (sides_.n_rows + kL) * steps * vectors, tiles);

    factors_ = arena_.take<Factors<T>>(sets_ * header_.steps);
    faults_ = arena_.take<T>(sets_ * header_.outputs);
    panel_ = arena_.take<T>(header_.job == kVariances ? 0 : strips_ * pitch_ * features_ + kL);
    column_variances_ = arena_.take<V>(strips_ * kWide);
    column_tables_ = arena_.take<V>(sets_ * strips_ * table_ * kWide);
    worker_ = arena_.take<Worker>(workers_);
    for (int w = 0; w < workers_; ++w) {
      Worker worker;
      V** tiles[] = {&worker.gram, &worker.near, &worker.far};
      for (V** tile : tiles) *tile = arena_.take<V>(tile_);
      worker.nngp = arena_.take<V>(header_.wants_nngp * header_.outputs * tile_);
      worker.ntk = arena_.take<V>(header_.wants_ntk * header_.outputs * tile_);
      worker.row_tables = arena_.take<V>(ceil_div(tall_, kL) * table_);
      worker.variances = arena_.take<V>(header_.buffers);
      worker.states = arena_.take<DenseState<T, kWide>>(header_.buffers * kTall);
      worker.row_variances = arena_.take<T>(kRows);
      if (worker_) worker_[w] = worker;
    }
  }

  Resources resources() const { return {arena_.bytes(), workers_}; }

  void run(Team* team) {
    for (first_set_ = 0; first_set_ < call_.sets; first_set_ += sets_) {
      prepare_sets();
      for (first_ = 0; first_ < sides_.n_columns; first_ += strips_ * kStrip) run_panel(team);
    }
  }

 protected:
  void prepare_sets() {
    live_sets_ = least(sets_, call_.sets - first_set_);
    for (Index set = 0; set < live_sets_; ++set) {
      const T* values = static_cast<const T*>(call_.coefficients);
      values += (first_set_ + set) * call_.set_size;
      prepare(&header_, values, factors_ + set * header_.steps, faults_ + set * header_.outputs);
    }
  }

  void run_panel(Team* team) {
    Index end = least(sides_.n_columns, first_ + strips_ * kStrip);
    Index strips = ceil_div(end - first_, kStrip);
    T* variances = header_.job == kVariances ? sides_.nngp : nullptr;
    for_each(team, 0, strips, [&](Index strip, int w) { pack(strip, worker_[w], variances); });
    if (header_.job == kVariances) return;
    Index blocks = ceil_div(header_.job == kTriangle ? end : sides_.n_rows, kRows);
    Index parts = clamp(ceil_div(8 * (workers_ - 1), blocks), 1, strips);
    for_each(team, 0, blocks * parts, [&](Index task, int w) {
      Index part = task % parts;
      run_rows(task / parts * kRows, part * strips / parts, (part + 1) * strips / parts,
               worker_[w]);
    });
  }

  // The mean square of an example, or NaN if it is not finite.
  T variance(const T* x) const {
    Pack<T, 4> total = T(0);
    Index k = 0;
    while (k + 4 * kL <= features_) {
      Pack<T, 4> sum = T(0);
      for (int i = 0; i < 32 && k + 4 * kL <= features_; ++i, k += 4 * kL) {
        auto values = Pack<T, 4>::load_unaligned(x + k);
        sum = fma(values, values, sum);
      }
      total += sum;
    }
    V sum = T(0);
    for (; k + kL <= features_; k += kL) sum += V::load_unaligned(x + k) * V::load_unaligned(x + k);
    sum.v[0] += (total.v[0] + total.v[1]) + (total.v[2] + total.v[3]);
    double rest = 0;
    for (; k < features_; ++k) rest += double(x[k]) * x[k];
    for (int lane = 0; lane < kL; ++lane) rest += sum.v[0][lane];
    return T(rest / features_) + T(0 * rest);
  }

  V* column_table(Index set, Index strip) const {
    return column_tables_ + (set * strips_ + strip) * table_ * kWide;
  }

  T* panel_of(Index strip) const { return panel_ + strip * pitch_ * features_; }

  void lay_out(const T* x, Index live, T* to) const {
    if (pitch_ >= kL) return transpose(x, features_, live, reinterpret_cast<V*>(to), wide_);
    for (Index k = 0; k < features_; ++k) {
      for (Index lane = 0; lane < live; ++lane) *to++ = x[lane * features_ + k];
    }
    for (int lane = 0; lane < kL; ++lane) to[lane] = 0;
  }

  // Lays a strip of columns out by feature, and records their per-example values.
  void pack(Index strip, const Worker& worker, T* variances) {
    Index first = first_ + strip * kStrip, count = least(kStrip, sides_.n_columns - first);
    for (int v = 0; v < kWide; ++v) {
      V& q = column_variances_[strip * kWide + v];
      q = T(0);
      Index live = clamp(count - v * kL, 0, kL);
      const T* x = sides_.columns + (live ? first + v * kL : 0) * features_;
      for (Index lane = 0; lane < live; ++lane) q.v[0][lane] = variance(x + lane * features_);
      if (live && header_.job != kVariances) lay_out(x, live, panel_of(strip) + v * kL);
      for (Index set = 0; set < live_sets_; ++set) {
        V last = record_dense(header_, factors_ + set * header_.steps, q,
                              numbers_from<T>(first + v * kL), column_table(set, strip) + v, kWide,
                              worker.variances);
        if (!variances) continue;
        T* out = variances + (first_set_ + set) * sides_.matrix_size + first;
        for (Index lane = 0; lane < live; ++lane) {
          out[v * kL + lane] = last.v[0][lane] + faults_[set];
        }
      }
    }
  }

  void run_rows(Index row, Index strip, Index end_strip, const Worker& worker) const {
    Index rows = least(kRows, sides_.n_rows - row);
    const T* x = sides_.rows + row * features_;
    for (Index r = 0; r < kRows; ++r) {
      worker.row_variances[r] = r < rows ? variance(x + r * features_) : 0;
    }
    for (Index recorded = -1; strip < end_strip; ++strip) {
      Index column = first_ + strip * kStrip, columns = least(kStrip, sides_.n_columns - column);
      Index live = header_.job == kTriangle ? least(rows, column + columns - row) : rows;
      if (live <= 0) continue;
      const T* panel = panel_of(strip);
      int vectors = ceil_div(columns, kL);
      multiply(x, live, panel, vectors, worker.gram);
      measure_chords(x, live, panel, vectors, column_variances_ + strip * kWide, worker);

      for (Index set = 0; set < live_sets_; ++set) {
        const Factors<T>* factors = factors_ + set * header_.steps;
        for (Index r = 0; r < rows && set != recorded; r += kL) {
          record_dense(header_, factors, V::load_unaligned(worker.row_variances + r),
                       numbers_from<T>(row + r), worker.row_tables + r / kL * table_, 1,
                       worker.variances);
        }
        recorded = set;
        for (Index r = 0; r < live; r += kTall) {
          apply_layers(factors, r, least(kTall, live - r), column_table(set, strip),
                       faults_ + set * header_.outputs, worker);
        }
        for (Index output = 0; output < header_.outputs; ++output) {
          Index from = output * tile_;
          Index to = ((first_set_ + set) * header_.outputs + output) * sides_.matrix_size;
          if (sides_.nngp) write(worker.nngp + from, sides_.nngp + to, row, live, column, columns);
          if (sides_.ntk) write(worker.ntk + from, sides_.ntk + to, row, live, column, columns);
        }
      }
    }
  }

  void multiply(const T* x, Index rows, const T* panel, int vectors, V* gram) const {
    for (Index i = 0; i < ceil_div(rows, kTall) * kTall * kWide; ++i) gram[i] = T(0);
    for (Index k = 0; k < features_; k += kDepth) {
      Index depth = least(kDepth, features_ - k);
      for (Index r = 0; r < rows; r += kTall) {
        const T* a[kTall];
        for (int i = 0; i < kTall; ++i) a[i] = x + least(r + i, rows - 1) * features_ + k;
        const T* b = panel + k * pitch_;
        if (vectors == kWide) {
          accumulate<kWide>(a, b, kStrip, depth, gram + r * kWide);
        } else {
          for (int v = 0; v < vectors; ++v)
            accumulate<1>(a, b + v * kL, pitch_, depth, gram + r * kWide + v);
        }
      }
    }
  }

  template <int Wide>
  static void accumulate(const T* const* a, const T* b, Index stride, Index depth, V* gram) {
    using P = Pack<T, Wide>;
    P sum[kTall];
    NTKBATCH_UNROLL for (int i = 0; i < kTall; ++i) sum[i] = T(0);
    for (Index k = 0; k < depth; ++k) {
      P column = P::load_unaligned(b + k * stride);
      NTKBATCH_UNROLL for (int i = 0; i < kTall; ++i) sum[i] = fma(column, a[i][k], sum[i]);
    }
    NTKBATCH_UNROLL for (int i = 0; i < kTall; ++i) {
      (P::load(gram + i * kWide) + sum[i]).store(gram + i * kWide);
    }
  }

  // Turns sums of products into K and the squared chords between unit vectors. A short chord is
  // lost in the product's rounding, so it is measured again from the differences themselves.
  void measure_chords(const T* x, Index rows, const T* panel, int vectors, const V* variances,
                      const Worker& worker) const {
    constexpr T kShort = 1.0 / 32;
    auto reciprocal_root = [](const V& q) { return if_less(T(0), q, T(1) / sqrt(q), T(0)); };
    V row_scales[kRows / kL];
    for (Index r = 0; r < rows; r += kL) {
      row_scales[r / kL] = reciprocal_root(V::load_unaligned(worker.row_variances + r));
    }
    for (int v = 0; v < kWide; ++v) {
      V scale2 = reciprocal_root(variances[v]);
      for (Index r = 0; r < rows; ++r) {
        T scale1 = row_scales[r / kL].v[0][r % kL];
        V k = worker.gram[r * kWide + v] * T(1.0 / features_), cosine = k * scale1 * scale2;
        V chord = fma(abs(cosine), T(-2), T(2));
        if (v < vectors && any_less(chord, kShort)) {
          V signed_scale = if_less(cosine, T(0), -scale2, scale2);
          chord = if_less(chord, kShort,
                          distance(x + r * features_, scale1, panel + v * kL, signed_scale), chord);
        }
        worker.gram[r * kWide + v] = k + T(0) * (variances[v] + worker.row_variances[r]);
        worker.near[r * kWide + v] = if_less(cosine, T(0), T(4) - chord, chord);
        worker.far[r * kWide + v] = if_less(cosine, T(0), chord, T(4) - chord);
      }
    }
  }

  V distance(const T* x, T scale1, const T* column, const V& scale2) const {
    V total = T(0);
    for (Index k = 0; k < features_;) {
      V even = T(0), odd = T(0);
      for (Index end = least(k + 2 * kDepth, features_); k < end; ++k) {
        V apart = V::load_unaligned(column + k * pitch_) * scale2 - x[k] * scale1;
        V next = fma(apart, apart, even);
        even = odd, odd = next;
      }
      total += even + odd;
    }
    return total * T(1.0 / features_);
  }

  // Loads the states of some rows of a tile, and finds their tables.
  void start_rows(Index row, int rows, const Worker& worker, const T** row_tables) const {
    using P = Pack<T, kWide>;
    for (int i = 0; i < rows; ++i) {
      Index r = row + i, at = r * kWide;
      row_tables[i] = worker.row_tables[r / kL * table_].lanes() + r % kL;
      P k = P::load(worker.gram + at);  // 0 K carries a NaN into T.
      worker.states[i] = {k, k * T(0), P::load(worker.near + at), P::load(worker.far + at)};
    }
  }

  void apply_layers(const Factors<T>* factors, Index row, int rows, const V* column_table,
                    const T* faults, const Worker& worker) const {
    using P = Pack<T, kWide>;
    const T* row_tables[kTall];
    start_rows(row, rows, worker, row_tables);
    auto run = sides_.ntk ? run_dense<true, T, kWide> : run_dense<false, T, kWide>;
    for (int output = 0; output < header_.outputs; ++output) {  // Each has one stage.
      const Stage& stage = stages_of(&header_)[output];
      const int affine = last_affine_run(header_, stage);
      run(header_, stage.first_step, affine, factors, row_tables, column_table, worker.states, rows,
          kTall);
      int buffer = affine < stage.end_step ? steps_of(&header_)[affine].source : stage.result;
      for (int i = 0; i < rows; ++i) {
        P k = worker.states[buffer * kTall + i].k, t = worker.states[buffer * kTall + i].t;
        for (const Factors<T>* f = factors + affine; f < factors + stage.end_step; ++f) {
          t = fma(t, f->w_var, fma(k, f->ntk_gain, f->ntk_bias)), k = fma(k, f->w_var, f->b_var);
        }
        Index at = output * tile_ + (row + i) * kWide;
        if (sides_.nngp) (k + faults[output]).store(worker.nngp + at);
        if (sides_.ntk) (t + faults[output]).store(worker.ntk + at);
      }
    }
  }

  // Asks for the cache lines of a block of a result all at once, where stores would wait in turn.
  // Unless it is inlined, GCC takes it to have no effect and drops the call.
  NTKBATCH_INLINE void prefetch(const T* corner, Index rows, Index columns) const {
    constexpr Index kLine = 64 / sizeof(T);
    for (Index r = 0; r < rows; ++r, corner += sides_.row_stride) {
      for (Index c = 0; c < columns + kLine - 1; c += kLine) {
        __builtin_prefetch(corner + least(c, columns - 1), 1, 2);
      }
    }
  }

  void write(const V* tile, T* out, Index row, Index rows, Index column, Index columns) const {
    const T* values = tile->lanes();
    bool mirror = header_.job == kTriangle;
    if (header_.outputs > 1 && sides_.column_stride == 1) {  // Writing then rivals the arithmetic.
      prefetch(out + row * sides_.row_stride + column, rows, columns);
      if (mirror) prefetch(out + column * sides_.row_stride + row, columns, rows);
    }
    for (Index r = 0; r < rows; ++r) {
      Index c = mirror ? most(0, row + r - column) : 0;
      T* to = out + (row + r) * sides_.row_stride + column * sides_.column_stride;
      if (sides_.column_stride == 1 && columns - c == kStrip) {
        __builtin_memcpy(to, values + r * kStrip, kStrip * sizeof(T));
      } else {
        for (; c < columns; ++c) to[c * sides_.column_stride] = values[r * kStrip + c];
      }
    }
    if (!mirror) return;
    if (rows == kRows && columns == kStrip && row + rows <= column) {
      for (int v = 0; v < kWide; ++v) {
        for (int r = 0; r < kRows; r += kL) {
          untranspose(tile + r * kWide + v, kWide, kL,
                      out + (column + v * kL) * sides_.row_stride + row + r, sides_.row_stride);
        }
      }
      return;
    }
    for (Index c = 0; c < columns; ++c) {
      T* to = out + (column + c) * sides_.row_stride + row;
      for (Index r = 0, end = least(rows, column + c - row); r < end; ++r) {
        to[r] = values[r * kStrip + c];
      }
    }
  }

  const Call& call_;
  const Header& header_;
  Sides<T> sides_;
  Arena arena_;
  Index features_, table_;
  Index sets_, strips_, wide_, tall_, tile_;  // what the scratch holds at once
  Index pitch_;                               // from one feature of a panel to the next
  int workers_;
  Index first_set_ = 0, live_sets_ = 0, first_ = 0;  // the sets and columns that it holds now
  Factors<T>* factors_;
  T *faults_, *panel_;
  V *column_variances_, *column_tables_;
  Worker* worker_;
};

}  // namespace
}  // namespace ntkbatch
