// A fold's images, and the steps on them. A thread holds a strip of rows of one column at a time.
#pragma once

#include "../../native/src/cells.h"
#include "launch.h"

namespace ntkbatch {
namespace {

// With Rows = kStripRows the group covers the canvas, which is in shared memory, column by column.
// With Rows = 1 it moves over a canvas of any size, which lies anywhere, row by row.
template <class T, bool Ntk, int Rows>
class Canvas {
 public:
  using One = Cell<T, Ntk>;
  using Table = Tables<T, false>;
  static constexpr bool kOnChip = Rows > 1;

  // Every thread of the block must make one.
  NTKBATCH_INLINE Canvas(const Groups& groups, One* shared) : groups_(groups), padding_(shared) {
    const int thread = threadIdx.x, bits = groups.across_bits + groups.down_bits;
    column_ = thread & ((1 << groups.across_bits) - 1);
    row_ = ((thread & ((1 << bits) - 1)) >> groups.across_bits) * Rows;
    const int group = thread >> bits;
    const Index cells = Index{groups.buffers} * groups.buffer_cells;
    if (!kOnChip && groups.canvases) {
      Index place = Index{blockIdx.x} * (blockDim.x >> bits) + group;
      cells_ = static_cast<One*>(groups.canvases) + place * cells;
    } else {
      cells_ = shared + kPaddingCells + group * cells;
    }
    if (kOnChip && thread < kPaddingCells) shared[thread] = One::padding(thread >= Rows + 2);
  }

  NTKBATCH_INLINE One& at(int buffer, int row, int column) const {
    if (kOnChip) return cells_[buffer * groups_.buffer_cells + column * groups_.pitch + 1 + row];
    int copy = 2 * buffer + (flipped_ >> buffer & 1);
    return cells_[Index{copy} * groups_.buffer_cells + row * groups_.pitch + column];
  }

  // Calls visit(column) for each of this thread's, and likewise for its rows.
  template <class Visit>
  NTKBATCH_INLINE void each_column(const Line& x, const Visit& visit) const {
    for (int column = column_; column < x.length(); column += 1 << groups_.across_bits) {
      visit(column);
      if (kOnChip) break;
    }
  }
  template <class Visit>
  NTKBATCH_INLINE void each_row(const Line& y, const Visit& visit) const {
    const int end = kOnChip && row_ + Rows < y.length() ? row_ + Rows : y.length();
    const int stride = kOnChip ? 1 : 1 << groups_.down_bits;
    for (int row = row_; row < end; row += stride) visit(row);
  }

  // Every thread of the block must run each step, whether or not its fold is `needed`. With
  // `record`, which is for an example against itself at offset 0, an activation fills that table.
  NTKBATCH_INLINE void run(const Step& step, const Factors<T>& f, const Fold* folds, bool needed,
                           const Table& table, Pack<T>* record) {
    const Slide &down = step.slide[0], &across = step.slide[1];
    const Line y(needed ? down.out : 0, folds[0], output_spacing(step, 0));
    const Line x(across.out, folds[1], output_spacing(step, 1));
    const bool slides = down.size * down.stride * across.size * across.stride > 1;
    const bool in_place = slides && step.source == step.target;
    One strip[Rows];
    auto read = [&](int row, int column) NTKBATCH_ALWAYS {
      if (!slides) return own_cells(step, row, column, strip);
      if constexpr (kOnChip) {
        if (is_same3(down) && is_same3(across)) return box_sums(step.source, y, x, strip);
      }
      const Taps columns(across, Line(across.in, folds[1], step.spacing[1]), x, column);
      const Line from(down.in, folds[0], step.spacing[0]);
      NTKBATCH_UNROLL for (int r = 0; r < Rows; ++r) {
        const int inside = row + r < y.length() ? row + r : row;
        strip[r] = window_sum(step.source, Taps(down, from, y, inside), columns);
      }
    };
    if constexpr (kOnChip) {
      const bool inside = row_ < y.length() && column_ < x.length();
      if (inside) read(row_, column_);
      if (in_place) __syncthreads();
      if (inside) {
        activate_strip(step, f, y, x, row_, column_, table, nullptr, strip);
        One* out = &at(step.target, row_, column_);
        NTKBATCH_UNROLL for (int r = 0; r < Rows; ++r) out[r] = strip[r];
      }
    } else {
      Canvas after = *this;  // Each buffer has two copies, so that no step overwrites its input.
      if (in_place && needed) after.flipped_ ^= std::uint64_t{1} << step.target;
      each_row(y, [&](int row) NTKBATCH_ALWAYS {
        each_column(x, [&](int column) NTKBATCH_ALWAYS {
          read(row, column);
          activate_strip(step, f, y, x, row, column, table, record, strip);
          after.at(step.target, row, column) = strip[0];
        });
      });
      flipped_ = after.flipped_;
    }
    __syncthreads();
  }

 private:
  // The cells that one output's window reads along an axis: `count` from `first`, around `period`.
  struct Taps {
    int first, count, period;
    bool loses_gap;  // by padding; see `Cell::padding`

    NTKBATCH_INLINE Taps(const Slide& slide, const Line& in, const Line& out, int cell)
        : count(slide.size), period(in.length()), loses_gap(false) {
      if (slide.wraps) {
        first = cell * slide.stride - slide.before;
        while (first < 0) first += period;
        return;
      }
      const Piece piece = in.piece(out.in_first(cell));
      const int start = (cell - out.at(cell).start) * slide.stride - slide.before;
      const int end = start + slide.size < piece.length ? start + slide.size : piece.length;
      first = start > 0 ? start : 0, count = end - first, first += piece.start;
      loses_gap = count < slide.size && piece.offset;
    }
    NTKBATCH_INLINE int after(int cell) const { return cell + 1 == period ? 0 : cell + 1; }
  };

  static constexpr bool is_same3(const Slide& slide) {
    return slide.size == 3 && slide.stride == 1 && slide.before == 1 && !slide.wraps;
  }

  NTKBATCH_INLINE void own_cells(const Step& step, int row, int column, One* strip) const {
    const One* in = &at(step.source, row, column);
    NTKBATCH_UNROLL for (int r = 0; r < Rows; ++r) strip[r] = in[r];
    if (step.addend < 0) return;
    const One* addend = &at(step.addend, row, column);
    NTKBATCH_UNROLL for (int r = 0; r < Rows; ++r) strip[r] = strip[r] + addend[r];
  }

  NTKBATCH_INLINE One window_sum(int buffer, const Taps& rows, const Taps& columns) const {
    One sum = One::padding(rows.loses_gap || columns.loses_gap);
    NTKBATCH_ROLLED for (int i = 0, row = rows.first; i < rows.count; ++i, row = rows.after(row)) {
      One line = at(buffer, row, columns.first);
      NTKBATCH_ROLLED for (int j = 1, column = columns.first; j < columns.count; ++j) {
        line = line + at(buffer, row, column = columns.after(column));
      }
      sum = sum + line;
    }
    return sum;
  }

  // A 3x3 SAME window. Beside the edge of its piece, a thread reads a column of padding.
  NTKBATCH_INLINE void box_sums(int buffer, const Line& y, const Line& x, One* strip) const {
    const Piece piece = x.at(column_);
    const One* middle = &at(buffer, row_, column_) - 1;
    const One* edge = padding_ + (piece.offset ? Rows + 2 : 0);
    const One* left = column_ > piece.start ? middle - groups_.pitch : edge;
    const One* right = column_ + 1 < piece.start + piece.length ? middle + groups_.pitch : edge;
    One lines[Rows + 2];
    NTKBATCH_UNROLL for (int r = 0; r < Rows + 2; ++r) lines[r] = left[r] + middle[r] + right[r];

    // Bit r says whether a piece ends between lines r and r + 1.
    auto bit = [&](int row) { return unsigned(row - row_) <= Rows ? 1u << (row - row_) : 0u; };
    const unsigned ends = bit(0) | bit(y.first.length) | bit(y.length());
    const One beyond = One::padding(y.first.offset);
    NTKBATCH_UNROLL for (int r = 0; r < Rows; ++r) {
      One sum = lines[r + 1];
      if (!(ends >> r & 1)) sum = sum + lines[r];
      if (!(ends >> r & 2)) sum = sum + lines[r + 2];
      if (Ntk && ends >> r & 3) sum.part[One::kG] += beyond.part[One::kG];
      strip[r] = sum;
    }
  }

  // Rows past the end of the canvas read past the end of a step's table, and are never used.
  static NTKBATCH_INLINE void activate_strip(const Step& step, const Factors<T>& f, const Line& y,
                                             const Line& x, int row, int column, const Table& table,
                                             Pack<T>* record_in, One* strip) {
    if (step.addend >= 0) return;
    const int width = step.slide[1].out, pixels = step.slide[0].out * width;
    const Piece piece = x.at(column);
    const int place1 = step.table + piece.position1(column);
    const int place2 = step.table + piece.position2(column);
    const bool records = !Ntk && !kOnChip && record_in;
    const Table first =
        table.at(place1 + y.first.position1(row) * width, place2 + y.first.position2(row) * width);
    const int jump1 = (y.second.position1(row) - y.first.position1(row)) * width;
    const int jump2 = (y.second.position2(row) - y.first.position2(row)) * width;
    with_rule(records ? kLinearRule : f.rule, [&](auto rule) NTKBATCH_ALWAYS {
      constexpr Rule kRule = plainest(decltype(rule)::kRule, Ntk);
      if constexpr (decltype(rule)::kRule != kTiedRule) {  // `prepare` gives that one to no step.
        NTKBATCH_UNROLL for (int r = 0; r < Rows; ++r) {
          const bool later = !y.in_first(row + r) && y.second.length;
          const Table own =
              first.at(r * width + (later ? jump1 : 0), r * width + (later ? jump2 : 0));
          strip[r] = activate<kRule>(f, strip[r], own, 0, pixels);
        }
      }
    });
    if (records && f.rule != kLinearRule) {
      strip->part[0] = record(f, strip->part[0], record_in + place1 + row * width, pixels);
    }
  }

  const Groups& groups_;
  One *padding_, *cells_;
  int row_, column_;           // this thread's first
  std::uint64_t flipped_ = 0;  // for each buffer, which copy holds it
};

}  // namespace
}  // namespace ntkbatch
