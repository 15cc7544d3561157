// A fold's images, and the steps on them. A thread holds a strip of rows of one column at a time.
#pragma once

#include "../../native/src/scalings.h"
#include "launch.h"

namespace ntkbatch {
namespace {

// `array + place`, in global memory. Left to itself, the compiler spends four instructions on it.
template <class Item>
NTKBATCH_INLINE const Item* advanced(const Item* array, unsigned place) {
#if defined(__CUDACC__)
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(array) : "r"(place), "n"(int(sizeof(Item))));
  __builtin_assume(__isGlobal(array));
  return array;
#else
  return array + place;
#endif
}

// Rows of one column of a canvas, and the pixels of the two examples that each pairs. Rows past the
// end of the canvas have pixels past the end of the image, and what comes of them is never used.
template <int Rows>
struct Strip {
  int row, column;
  unsigned pixel1[Rows], pixel2[Rows];
  bool has_left, has_right, column_is_offset, row_is_offset;
  unsigned ends;  // bit r says whether a piece starts or ends above row r

  NTKBATCH_INLINE Strip(const Line& y, const Line& x, int width, int row, int column)
      : row(row), column(column) {
    const Piece h = x.at(column);
    NTKBATCH_UNROLL for (int r = 0; r < Rows; ++r) {
      const Piece v = y.piece(y.in_first(row + r) || !y.second.length);
      pixel1[r] = v.position1(row + r) * width + h.position1(column);
      pixel2[r] = v.position2(row + r) * width + h.position2(column);
    }
    has_left = column > h.start, has_right = column + 1 < h.start + h.length;
    column_is_offset = h.offset, row_is_offset = y.first.offset;
    auto bit = [&](int end) { return unsigned(end - row) <= Rows ? 1u << (end - row) : 0u; };
    ends = bit(0) | bit(y.first.length) | bit(y.length());
  }

  template <class Table>
  NTKBATCH_INLINE Table of_row(const Table& table, int r) const {
    return {advanced(table.first, pixel1[r]), advanced(table.second, pixel2[r])};
  }
};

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

  // Calls visit(strip) for each of this thread's, in an image of this width.
  template <class Visit>
  NTKBATCH_INLINE void each_strip(const Line& y, const Line& x, int width,
                                  const Visit& visit) const {
    for (int row = row_; row < y.length(); row += 1 << groups_.down_bits) {
      each_column(
          x, [&](int column) NTKBATCH_ALWAYS { visit(Strip<Rows>(y, x, width, row, column)); });
      if (kOnChip) break;
    }
  }

  // Runs steps whose outputs have one shape. Every thread of the block must, whether or not its
  // fold is `needed`. With `record`, which is for an example against itself at offset 0,
  // activations fill that table.
  NTKBATCH_INLINE void run(const Step* steps, const Reading* readings, const Factors<T>* factors,
                           int count, const Fold* folds, bool needed, const Table& table,
                           Pack<T>* record) {
    const int height = steps->slide[0].out, width = steps->slide[1].out, pixels = height * width;
    const Line y(needed ? height : 0, folds[0], output_spacing(*steps, 0));
    const Line x(width, folds[1], output_spacing(*steps, 1));
    const Strip<Rows> own(y, x, width, row_, column_);
    const bool inside = row_ < y.length() && column_ < x.length();
    NTKBATCH_ROLLED for (int s = 0; s < count; ++s) {
      const Step& step = steps[s];
      const Window window = readings[s].window;
      const bool in_place = window != kOwnCell && step.source == step.target;
      One cells[Rows];
      if constexpr (kOnChip) {
        if (inside) read(step, window, folds, own, cells);
        if (in_place) __syncthreads();
        if (inside) {
          activate_strip(step, factors[s], own, pixels, table, nullptr, cells);
          One* out = &at(step.target, row_, column_);
          NTKBATCH_UNROLL for (int r = 0; r < Rows; ++r) out[r] = cells[r];
        }
      } else {
        Canvas after = *this;  // Each buffer has two copies, so that no step overwrites its input.
        if (in_place && needed) after.flipped_ ^= std::uint64_t{1} << step.target;
        const bool records_scaling = !Ntk && record && step.scaling;
        Pack<T> mean = T(0);
        if (records_scaling && step.scaling == kNormAll) {
          auto variance = [&](int i, int j)
                              NTKBATCH_ALWAYS { return at(step.source, i, j).part[0]; };
          if (inside) mean = mean_variance<T>(height, width, variance);
          __syncthreads();
        }
        each_strip(y, x, width, [&](const Strip<1>& strip) NTKBATCH_ALWAYS {
          read(step, window, folds, strip, cells);
          if (Pack<T>& q = cells->part[0]; records_scaling) {
            q = record_scaling(step, factors[s], q, mean, record, strip.pixel1[0], pixels);
          } else {
            activate_strip(step, factors[s], strip, pixels, table, record, cells);
          }
          after.at(step.target, strip.row, strip.column) = cells[0];
        });
        flipped_ = after.flipped_;
      }
      __syncthreads();
    }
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

  // The sums of a step's window, or of its two buffers.
  NTKBATCH_INLINE void read(const Step& step, Window window, const Fold* folds,
                            const Strip<Rows>& strip, One* cells) const {
    const One* in = &at(step.source, strip.row, strip.column);
    if (kOnChip && window == kSame3x3) return box_sums(in, strip, cells);
    if (window == kOwnCell) {
      NTKBATCH_UNROLL for (int r = 0; r < Rows; ++r) cells[r] = in[r];
      if (step.addend < 0) return;
      const One* addend = &at(step.addend, strip.row, strip.column);
      NTKBATCH_UNROLL for (int r = 0; r < Rows; ++r) cells[r] = cells[r] + addend[r];
      return;
    }
    const Slide &down = step.slide[0], &across = step.slide[1];
    const Line y(down.out, folds[0], output_spacing(step, 0)),
        y_in(down.in, folds[0], step.spacing[0]);
    const Taps columns(across, Line(across.in, folds[1], step.spacing[1]),
                       Line(across.out, folds[1], output_spacing(step, 1)), strip.column);
    NTKBATCH_UNROLL for (int r = 0; r < Rows; ++r) cells[r] = One::padding(0);
    NTKBATCH_ROLLED for (int r = 0; r < Rows; ++r) {  // Registers have no index, so these shift.
      const int row = strip.row + r < y.length() ? strip.row + r : strip.row;
      NTKBATCH_UNROLL for (int i = 1; i < Rows; ++i) cells[i - 1] = cells[i];
      cells[Rows - 1] = window_sum(step.source, Taps(down, y_in, y, row), columns);
    }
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

  // Beside the edge of its piece, a thread reads a column of padding.
  NTKBATCH_INLINE void box_sums(const One* in, const Strip<Rows>& strip, One* cells) const {
    const One *middle = in - 1, *edge = padding_ + (strip.column_is_offset ? Rows + 2 : 0);
    const One* left = strip.has_left ? middle - groups_.pitch : edge;
    const One* right = strip.has_right ? middle + groups_.pitch : edge;
    One lines[Rows + 2];
    NTKBATCH_UNROLL for (int r = 0; r < Rows + 2; ++r) lines[r] = left[r] + middle[r] + right[r];
    const One beyond = One::padding(strip.row_is_offset);
    NTKBATCH_UNROLL for (int r = 0; r < Rows; ++r) {
      One sum = lines[r + 1];
      if (!(strip.ends >> r & 1)) sum = sum + lines[r];
      if (!(strip.ends >> r & 2)) sum = sum + lines[r + 2];
      if (Ntk && strip.ends >> r & 3) sum.part[One::kG] += beyond.part[One::kG];
      cells[r] = sum;
    }
  }

  static NTKBATCH_INLINE void activate_strip(const Step& step, const Factors<T>& f,
                                             const Strip<Rows>& strip, int pixels,
                                             const Table& tables, Pack<T>* record_in, One* cells) {
    if (step.addend >= 0) return;
    const bool records = !Ntk && !kOnChip && record_in;
    const Table table = tables.at(step.table, step.table);
    if (step.scaling) {
      NTKBATCH_UNROLL for (int r = 0; r < Rows; ++r) {
        const bool aligned = strip.pixel1[r] == strip.pixel2[r];
        cells[r] = step.scaling == kDropout
                       ? dropped(f, cells[r], aligned, strip.of_row(table, r), 0, pixels)
                       : scaled(cells[r], strip.of_row(table, r), 0, pixels);
      }
      return;
    }
    with_rule(records ? kLinearRule : f.rule, [&](auto rule) NTKBATCH_ALWAYS {
      constexpr Rule kRule = decltype(rule)::kRule;
      if constexpr (kRule != kTiedRule) {  // `prepare` gives that one to no step.
        NTKBATCH_UNROLL for (int r = 0; r < Rows; ++r) {
          cells[r] = activate<plainest(kRule, Ntk)>(f, cells[r], strip.of_row(table, r), 0, pixels);
        }
      }
    });
    if (records && f.rule != kLinearRule) {
      cells->part[0] = record(f, cells->part[0], record_in + step.table + strip.pixel1[0], pixels);
    }
  }

  const Groups& groups_;
  One *padding_, *cells_;
  int row_, column_;           // this thread's first
  std::uint64_t flipped_ = 0;  // for each buffer, which copy holds it
};

}  // namespace
}  // namespace ntkbatch
