// The gradients of a network with no spatial axes. Each tile is computed again and taken back
// through the layers. That leaves cotangents for a block of the Gram matrix, and two more matrix
// products turn those into the examples'.
#pragma once

#include "../dense.h"
#include "dense_tiles.h"

namespace ntkbatch {
namespace {

template <class T>
class DenseGradients : Dense<T> {
  using V = Pack<T>;
  using Base = Dense<T>;
  using Base::arena_, Base::header_, Base::sides_, Base::features_, Base::table_, Base::factors_;
  using Base::first_, Base::strips_, Base::workers_, Base::worker_, Base::column_variances_;
  using Base::kL, Base::kRows, Base::kTall, Base::kWide, Base::kStrip, Base::kDepth;
  static constexpr Index kBlockRows = 8 * kRows, kProductRows = 4 * kRows;

  // Tiles are dealt out to these in a fixed order, so that sums don't depend on the threads.
  struct Share {
    DenseRecord<T>* records;  // (steps, kTall, kWide)
    V* cotangents;            // (buffers, kWide, 2)
    V *row, *row_slopes, *column_slopes;
    V *row_roots, *row_lanes, *column_roots;
    V *scratch, *packed, *product;
    StepCotangents<V>* sums;
    StepCotangents<double>* totals;
  };

 public:
  DenseGradients(const Call& call, const Gradients& gradients)
      : Base(call),
        coefficients_(call, gradients),
        to_(header_, sides_, gradients),
        listed_(has_listed(header_)),
        height_(least(kBlockRows, ceil_div(sides_.n_rows, kRows) * kRows)),
        width_(strips_ * kStrip) {
    coefficients_.carve(arena_);
    const Index cells = header_.job == kVariances ? 0 : height_ * width_ / kL;
    for (V*& block : blocks_) block = arena_.template take<V>(cells);
    variances_[0] = arena_.template take<V>(strips_ * height_ / kL);
    variances_[1] = arena_.template take<V>(height_ / kRows * width_ / kL);
    shares_ = arena_.template take<Share>(workers_);
    for (int w = 0; w < workers_; ++w) {
      auto vectors = [&](Index count) { return arena_.template take<V>(count); };
      const Index steps = header_.steps;
      Share share;
      share.records = arena_.template take<DenseRecord<T>>(steps * kTall * kWide);
      share.cotangents = vectors(header_.buffers * kWide * 2);
      share.row = vectors(2 * table_), share.row_slopes = vectors(kRows / kL * table_);
      share.column_slopes = vectors(kWide * table_);
      share.row_roots = vectors(steps * kRows / kL), share.row_lanes = vectors(steps);
      share.column_roots = vectors(steps * kWide), share.scratch = vectors(steps + header_.buffers);
      share.packed = vectors(kDepth * kWide), share.product = vectors(kProductRows * kWide);
      share.sums = arena_.template take<StepCotangents<V>>(steps);
      share.totals = arena_.template take<StepCotangents<double>>(steps);
      if (shares_) shares_[w] = share;
    }
  }

  using Base::resources;

  void run(Team* team) {
    this->prepare_sets();
    coefficients_.differentiate(factors_);
    for (int w = 0; w < workers_; ++w) {
      for (int s = 0; s < header_.steps; ++s)
        shares_[w].sums[s].clear(), shares_[w].totals[s].clear();
    }
    for (first_ = 0; first_ < sides_.n_columns; first_ += width_) run_panel(team);
    for (int w = 0; w < workers_; ++w) coefficients_.add(factors_, shares_[w].totals);
  }

 private:
  void run_panel(Team* team) {
    const Index columns = least(width_, sides_.n_columns - first_),
                strips = ceil_div(columns, kStrip);
    for_each(team, 0, strips, [&](Index strip, int w) { this->pack(strip, worker_[w], nullptr); });
    const Index end = header_.job == kTriangle ? first_ + columns : sides_.n_rows;
    for (top_ = 0; top_ < end; top_ += height_) {
      const Index rows = least(height_, end - top_), tiles = ceil_div(rows, kRows) * strips;
      for_each(team, 0, workers_, [&](Index w, int) {
        for (Index tile = w; tile < tiles; tile += workers_) {
          run_tile(tile / strips * kRows, least(kRows, rows - tile / strips * kRows), tile % strips,
                   w);
        }
      });
      if (to_.of[0] && header_.job != kVariances) to_examples(team, 0, rows, columns);
      if (to_.of[1]) to_examples(team, 1, columns, rows);
    }
  }

  // `row` counts from the top of the block.
  void run_tile(Index row, Index rows, Index strip, int w) const {
    const Share& share = shares_[w];
    const DenseReverse<T> reverse{header_, factors_, coefficients_.sensitivities(), share.sums};
    const Index column = first_ + strip * kStrip,
                columns = least(kStrip, sides_.n_columns - column);
    const V* column_table = this->column_table(0, strip);
    for (Index i = 0; i < header_.steps * kWide; ++i) share.column_roots[i] = T(0);
    for (int v = 0; listed_ && v < kWide; ++v) {
      reverse.record_all_slopes(column_table + v, share.column_slopes + v, kWide);
    }
    const DenseExamples<T> examples{column_table, share.column_slopes, share.column_roots, kWide};
    if (header_.job != kVariances) run_pairs(reverse, examples, row, rows, strip, w);

    for (int v = 0; v < kWide; ++v) {
      V last = T(0);
      for (Index c = v * kL; header_.job == kVariances && c < least(columns, v * kL + kL); ++c) {
        last.lanes()[c % kL] = sides_.nngp[column + c] + *this->faults_;
      }
      variances_[1][row / kRows * width_ / kL + strip * kWide + v] = reverse.variances(
          column_variances_[strip * kWide + v], last,
          {column_table + v, share.column_slopes + v, share.column_roots + v, kWide},
          share.scratch);
    }
    move_to_totals(header_.steps, share.sums, share.totals);
  }

  void run_pairs(const DenseReverse<T>& reverse, const DenseExamples<T>& columns, Index row,
                 Index rows, Index strip, int w) const {
    const Share& share = shares_[w];
    const auto& worker = worker_[w];
    const Index column = first_ + strip * kStrip, count = least(kStrip, sides_.n_columns - column);
    const Index live =
        header_.job == kTriangle ? clamp(column + count - top_ - row, 0, rows) : rows;
    const T *x = sides_.rows + (top_ + row) * features_, *panel = this->panel_of(strip);
    for (Index r = 0; r < kRows; ++r) {
      worker.row_variances[r] = r < live ? this->variance(x + r * features_) : 0;
    }
    this->multiply(x, live, panel, ceil_div(count, kL), worker.gram);
    for (Index r = 0; count < kL && r < live; ++r) {  // Spare lanes have read other features.
      for (Index lane = count; lane < kL; ++lane) worker.gram[r * kWide].lanes()[lane] = 0;
    }
    this->measure_chords(x, live, panel, ceil_div(count, kL), column_variances_ + strip * kWide,
                         worker);
    for (Index i = 0; i < header_.steps * (kRows / kL); ++i) share.row_roots[i] = T(0);
    for (Index r = 0; r < live; r += kL) {
      V* table = worker.row_tables + r / kL * table_;
      record_dense(header_, factors_, V::load_unaligned(worker.row_variances + r),
                   numbers_from<T>(top_ + row + r), table, 1, worker.variances);
      if (listed_) reverse.record_all_slopes(table, share.row_slopes + r / kL * table_, 1);
    }

    V* block = blocks_[0] + (row * width_ + strip * kStrip) / kL;
    auto pull = sides_.ntk ? &DenseGradients::pull_rows<true> : &DenseGradients::pull_rows<false>;
    for (Index r = 0; r < live; r += kTall) {
      (this->*pull)(reverse, columns, top_ + row, r, least(kTall, live - r), column, count, block,
                    w);
    }
    for (Index r = live; r < kRows; ++r) {
      for (int v = 0; v < kWide; ++v) block[r * width_ / kL + v] = T(0);
    }
    for (Index r = 0; r < kRows; r += kL) {
      const Index group = r / kL;
      variances_[0][(strip * height_ + row + r) / kL] =
          r >= live ? V(0)
                    : reverse.variances(
                          V::load_unaligned(worker.row_variances + r), T(0),
                          {worker.row_tables + group * table_, share.row_slopes + group * table_,
                           share.row_roots + group * header_.steps, 1},
                          share.scratch);
      for (int v = 0; to_.of[1] && v < kWide; ++v) {
        T* to = blocks_[1]->lanes() + (strip * kStrip + v * kL) * height_ + row + r;
        untranspose(block + r * width_ / kL + v, width_ / kL, kL, to, height_);
      }
    }
  }

  // Takes some rows of a tile through the steps and back, and leaves their cotangents in `block`.
  template <bool Ntk>
  void pull_rows(const DenseReverse<T>& reverse, const DenseExamples<T>& columns, Index top,
                 Index row, int rows, Index column, Index count, V* block, int w) const {
    const Share& share = shares_[w];
    const auto& worker = worker_[w];
    const T* row_tables[kTall];
    this->start_rows(row, rows, worker, row_tables);
    for (int s = 0; s < header_.steps; ++s) {
      const Step& step = steps_of(&header_)[s];
      for (int i = 0; i < rows; ++i) {
        DenseState<T, kWide>&in = worker.states[step.source * kTall + i], after;
        V* record = &share.records[(s * kTall + i) * kWide].k;
        in.k.store(record, 3), (Ntk ? in.t : T(0)).store(record + 1, 3);
        if (factors_[s].rule == kLinearRule) continue;
        dense_step<false, kLinearRule, T, kWide>(factors_[s], row_tables[i] + step.table * kL,
                                                 columns.table + step.table * kWide, in, nullptr,
                                                 after);
        min(after.near, after.far).store(record + 2, 3);
      }
      run_dense<Ntk>(header_, s, s + 1, factors_, row_tables, columns.table, worker.states, rows,
                     kTall);
    }

    auto* cotangents = reinterpret_cast<Cotangent<T, Ntk>*>(share.cotangents);
    for (int i = 0; i < rows; ++i) {
      const Index r = row + i;
      const T* slopes = share.row_slopes[r / kL * table_].lanes() + r % kL;
      for (Index j = 0; j < table_; ++j) share.row[j] = row_tables[i][j * kL];
      for (Index j = 0; listed_ && j < table_; ++j) share.row[table_ + j] = slopes[j * kL];
      for (int s = 0; s < header_.steps; ++s) share.row_lanes[s] = T(0);
      for (int j = 0; j < header_.buffers * kWide; ++j) cotangents[j] = cotangents->zero();
      const DenseExamples<T> own{share.row, share.row + table_, share.row_lanes, 1};
      for (int output = header_.outputs - 1; output >= 0; --output) {  // Each has one stage.
        const Stage& stage = stages_of(&header_)[output];
        V seeds[2][kWide];
        read_seeds(sides_.nngp, output, top + r, column, count, seeds[0]);
        if (Ntk) read_seeds(sides_.ntk, output, top + r, column, count, seeds[1]);
        for (int v = 0; v < kWide; ++v) {
          const V fault = fma(worker.gram[r * kWide + v], T(0), this->faults_[output]);
          cotangents[stage.result * kWide + v] +=
              cotangents->of(seeds[0][v] + fault, seeds[Ntk][v]);
        }
        for (int s = stage.end_step - 1; s >= stage.first_step; --s) {
          reverse.template step<Ntk, kWide>(s, share.records + (s * kTall + i) * kWide, own,
                                            columns, cotangents);
        }
      }
      for (int v = 0; v < kWide; ++v) block[r * width_ / kL + v] = cotangents[v].k();
      for (int s = 0; s < header_.steps; ++s) {
        share.row_roots[r / kL * header_.steps + s].lanes()[r % kL] =
            sum_of_lanes(share.row_lanes[s]);
      }
    }
  }

  void read_seeds(const T* matrix, int output, Index i, Index column, Index count, V* to) const {
    if (matrix && header_.job == kRectangle && sides_.column_stride == 1 && count == kStrip) {
      const T* from = matrix + output * sides_.matrix_size + i * sides_.row_stride + column;
      return Pack<T, kWide>::load_unaligned(from).store(to);
    }
    for (int v = 0; v < kWide; ++v) to[v] = T(0);
    for (Index c = 0; matrix && c < count; ++c) {
      to->lanes()[c] = seed_of(header_, sides_, matrix, output, i, column + c);
    }
  }

  // Adds to the gradients of one side's `count` examples of the block, from the other's `others`:
  // K = x1 . x2 / features, and q = x . x / features.
  void to_examples(Team* team, int side, Index count, Index others) const {
    const Index first = side ? first_ : top_, other_first = side ? top_ : first_;
    const T* x = (side ? sides_.columns : sides_.rows) + first * features_;
    const T* other = (side ? sides_.rows : sides_.columns) + other_first * features_;
    const Index pitch = side ? height_ : width_, parts = ceil_div(others, side ? kRows : kStrip);
    const Index groups = ceil_div(count, kProductRows);
    for_each(team, 0, groups * ceil_div(features_, kStrip), [&](Index task, int w) {
      const Index start = task % groups * kProductRows, rows = least(kProductRows, count - start);
      const Index feature = task / groups * kStrip, wide = least(kStrip, features_ - feature);
      Index begin = 0, end = header_.job == kVariances ? 0 : others;
      if (header_.job == kTriangle && side) end = least(end, first + start + rows - other_first);
      if (header_.job == kTriangle && !side) begin = most(0, first + start - other_first);
      const Share& share = shares_[w];
      for (Index i = 0; i < ceil_div(rows, kTall) * kTall * kWide; ++i) share.product[i] = T(0);
      for (Index k = begin; k < end; k += kDepth) {
        const Index depth = least(kDepth, end - k);
        pack_features(other + k * features_ + feature, depth, wide, share.packed);
        for (Index r = 0; r < rows; r += kTall) {
          const T* a[kTall];
          for (int i = 0; i < kTall; ++i) {
            a[i] = blocks_[side]->lanes() + (start + least(r + i, rows - 1)) * pitch + k;
          }
          Base::template accumulate<kWide>(a, share.packed->lanes(), kStrip, depth,
                                           share.product + r * kWide);
        }
      }
      for (Index r = 0; r < rows; ++r) {
        T of_variance = 0;
        for (Index part = 0; part < parts; ++part) {
          of_variance += variances_[side]->lanes()[part * (side ? width_ : height_) + start + r];
        }
        const Index at = (start + r) * features_ + feature;
        add_row(share.product + r * kWide, 2 * of_variance, x + at, wide,
                to_.of[side] + first * features_ + at);
      }
    });
  }

  void pack_features(const T* x, Index depth, Index wide, V* to) const {
    for (Index k = 0; k < depth; ++k, x += features_, to += kWide) {
      if (wide == kStrip) {
        Pack<T, kWide>::load_unaligned(x).store(to);
      } else {
        for (Index i = 0; i < kStrip; ++i) to->lanes()[i] = i < wide ? x[i] : 0;
      }
    }
  }

  void add_row(const V* product, T own, const T* x, Index wide, T* gradient) const {
    const T scale = 1.0 / features_;
    Index i = 0;
    for (; i + kL <= wide; i += kL) {
      const V sum = fma(fma(V::load_unaligned(x + i), own, product[i / kL]), scale,
                        V::load_unaligned(gradient + i));
      __builtin_memcpy(gradient + i, &sum, sizeof sum);
    }
    for (; i < wide; ++i) gradient[i] += (x[i] * own + product->lanes()[i]) * scale;
  }

  Coefficients<T, T> coefficients_;
  SideGradients<T> to_;
  bool listed_;
  Index height_, width_, top_ = 0;  // of the block
  V* blocks_[2];                    // its cotangents, by rows and by columns
  V* variances_[2];                 // those of the input variances, with a part from each tile
  Share* shares_;
};

}  // namespace
}  // namespace ntkbatch
