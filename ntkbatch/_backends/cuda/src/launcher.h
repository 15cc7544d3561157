// The host's part of a call: divides its scratch and its pairs, and launches the kernels.
#pragma once

#include "../../native/src/rules.h"
#include "../../native/src/workspace.h"
#include "driver.h"

namespace ntkbatch {
namespace {

// Each is the most that a part of the scratch takes, unless one example or one pair needs more.
constexpr Index kTableBytes = 1 << 25, kSumBytes = 1 << 26, kCanvasBytes = 1 << 27;
constexpr Index kSharedBytes = 48 << 10;  // What every GPU gives a block without being asked.
constexpr int kBlockThreads = 128;

inline bool may_redo(const Header& header, bool narrow) {
  return narrow && header.wants_ntk && has_relu(header, 0);
}

// How many examples of each set have their tables at hand.
inline Index block_side(const Header& header) {
  return clamp(kTableBytes / (header.table * sizeof(double)), 1, 1024);
}

// How joined stages are launched.
template <class T>
struct Grid {
  Kernel kernel;
  Groups groups;
  Index threads, shared_bytes;
  Index canvas_bytes;  // for a block, where its canvases don't fit in shared memory

  Grid(const Header& header, const Stage& head, Pass pass, bool ntk, bool records) {
    const Index cell_bytes = (ntk ? 3 : 1) * sizeof(T);
    const int height = records ? head.in[0] : longest_line(&header, head, pass, 0);
    const int width = records ? head.in[1] : longest_line(&header, head, pass, 1);
    // An odd pitch puts the columns of a warp in different banks.
    const int strips = ceil_div(height, kStripRows<T>), pitch = strips * kStripRows<T> + 3;
    kernel = kStrips, groups = {bits(width), bits(strips), pitch, 0, header.buffers, nullptr};
    if (!records && height > kStripRows<T> / 2 && Index{1} << group_bits() <= kMostThreads) {
      groups.buffer_cells = pitch * width;
      if (fits(cell_bytes)) return;
    }
    const int across = least(bits(width), 8), down = least(bits(height), 8 - across);
    kernel = kCells, groups = {across, down, width, height * width, 2 * header.buffers, nullptr};
    if (!fits(cell_bytes)) canvas_bytes = shared_bytes, shared_bytes = 0;
  }

  Index blocks(Index tasks) const { return ceil_div(tasks, threads >> group_bits()); }

 private:
  static int bits(int count) { return count > 1 ? 32 - __builtin_clz(count - 1) : 0; }
  int group_bits() const { return groups.across_bits + groups.down_bits; }

  bool fits(Index cell_bytes) {
    const Index size = Index{1} << group_bits(), each = Index{groups.buffers} * groups.buffer_cells;
    for (threads = most(size, kBlockThreads), canvas_bytes = 0;; threads /= 2) {
      shared_bytes = (kPaddingCells + threads / size * each) * cell_bytes;
      if (shared_bytes <= kSharedBytes) return true;
      if (threads <= most(size, kWarp)) return false;
    }
  }
};

// Part of the result for one set of coefficients.
struct Block {
  Index set, row, rows, column, columns;
};

// Computes blocks in T.
template <class T>
class Launcher {
 public:
  // `call.header` is on the host, and all else on the device. With no scratch it only measures.
  Launcher(const Call& call, bool narrow, void* scratch)
      : call_(call), header_(*call.header), arena_(scratch), launch_{} {
    launch_.narrow = narrow, launch_.n2 = call.n2;
    launch_.n1 = header_.job == kVariances ? 1 : call.n1;
    const Index side = block_side(header_), columns = least(side, call.n2);
    const bool one_set = header_.job == kVariances || (header_.job == kTriangle && call.n2 <= side);
    const Index rows = one_set ? 0 : least(side, call.n1);
    const Index pairs = header_.job == kVariances ? columns : least(side, call.n1) * columns;

    Index folds = 1, least_canvases = 0, all_canvases = 0;
    each_launch([&](const Stage& head, Pass pass, bool ntk, bool records) {
      const Grid<T> grid(header_, head, pass, ntk, records);
      const Index count = records ? 1 : folds_of(head, pass);
      folds = most(folds, count), least_canvases = most(least_canvases, grid.canvas_bytes);
      // No more than 64 blocks to a pair, so that a small tile has a small scratch.
      all_canvases = most(all_canvases, grid.canvas_bytes * grid.blocks(least(count, 64) * pairs));
    });
    canvas_bytes_ = most(least_canvases, least(all_canvases, kCanvasBytes));
    const Index sums = most(sums_each(kPairs), sums_each(kSelves));
    // A launch numbers its folds in 31 bits, and is short enough for a GPU that has a screen.
    const Index most_pairs =
        least((Index{1} << 30) / folds, (Index{1} << 32) / most(header_.work, 1));
    batch_ =
        clamp(least(kSumBytes / (sums * sizeof(double)), most_pairs), 1, least(pairs, 1 << 16));

    launch_.factors = arena_.take<Factors<T>>(header_.steps);
    launch_.faults = arena_.take<T>(header_.outputs);
    launch_.readings = arena_.take<Reading>(header_.steps);
    launch_.outlets = arena_.take<Outlet>(2 * header_.stages);
    const Index overhang = Index{kStripRows<T>} * least(stages_of(&header_)->in[1], kMostThreads);
    row_tables_ = arena_.take<T>(rows * header_.table + overhang);
    column_tables_ = arena_.take<T>(columns * header_.table + overhang);
    launch_.states = arena_.take<PairState>(batch_);
    launch_.sums = arena_.take<double>(batch_ * sums);
    canvases_ = arena_.take<char>(canvas_bytes_);
  }

  Index bytes() const { return arena_.bytes(); }

  // With `doubted`, only that many pairs, which `doubts` lists. Otherwise it gets any new ones.
  void run(Stream& stream, const Header* header, const Block& block, Doubts* doubts, int doubted) {
    stream_ = &stream, launch_.header = header, launch_.doubts = doubts;
    const Index matrices = block.set * header_.outputs * launch_.n1 * launch_.n2;
    launch_.coefficients = element(call_.coefficients, block.set * call_.set_size);
    launch_.nngp = header_.wants_nngp ? element(call_.nngp, matrices) : nullptr;
    launch_.ntk = header_.wants_ntk ? element(call_.ntk, matrices) : nullptr;
    start(false, kPrepare, 1, 1);

    const Examples columns = recorded(call_.x2, column_tables_, block.column, block.columns);
    if (header_.job == kVariances) return;
    const bool diagonal = header_.job == kTriangle && block.row == block.column;
    launch_.rows = diagonal ? columns : recorded(call_.x1, row_tables_, block.row, block.rows);
    launch_.columns = columns;
    if (doubted) return run_pairs(kDoubtfulPairs, doubted);
    if (diagonal) return run_pairs(kUpperTriangle, block.rows * (block.rows + 1) / 2);
    run_pairs(kEveryPair, block.rows * block.columns);
  }

 private:
  static Index folds_of(const Stage& head, Pass pass) {
    return Index{Folds(head, pass, 0).count()} * Folds(head, pass, 1).count();
  }

  Pass own_pass() const { return header_.job == kVariances ? kPairs : kSelves; }

  Index sums_each(Pass pass) const {
    Index sums = 0;
    for (int s = 0; s < header_.stages; ++s) {
      sums += sums_of(stages_of(&header_)[s], pass, pass == kPairs && header_.wants_ntk);
    }
    return sums;
  }

  // Calls visit(head, pass, ntk, records) for each launch of stages that a batch needs, in order.
  template <class Visit>
  void each_launch(bool selves, const Visit& visit) const {
    const Pass pass = selves ? own_pass() : kPairs;
    for (int s = 0; s < header_.stages; ++s) {
      const Stage& head = stages_of(&header_)[s];
      if (head.resumes || head.reach[pass][0] < 0) continue;
      if (selves) visit(head, pass, false, true);  // The other offsets read what this one records.
      if (folds_of(head, pass) > selves) visit(head, pass, !selves && header_.wants_ntk, false);
    }
  }
  template <class Visit>
  void each_launch(const Visit& visit) const {
    each_launch(true, visit);
    if (header_.job != kVariances) each_launch(false, visit);
  }

  void* element(const void* array, Index place) const {
    return static_cast<char*>(const_cast<void*>(array)) + place * (launch_.narrow ? 4 : 8);
  }

  void start(bool ntk, Kernel kernel, Index blocks, Index threads, Index shared_bytes = 0) {
    stream_->launch(Number<T>::kIsDouble, ntk, kernel, blocks, threads, shared_bytes, launch_);
  }
  void start_threads(bool ntk, Kernel kernel, Index threads) {
    start(ntk, kernel, ceil_div(threads, kBlockThreads), kBlockThreads);
  }

  // Takes each example through the network against itself, as far as its table needs.
  Examples recorded(const void* x, T* tables, Index first, Index count) {
    launch_.rows =
        launch_.columns = {element(x, first * features_of(&header_)), tables, first, int(count)};
    start_threads(false, kFill, count * kWarp);
    run_pairs(kEachWithItself, count);
    return launch_.columns;
  }

  void run_pairs(Pairing pairing, Index count) {
    const bool selves = pairing == kEachWithItself, ntk = !selves && header_.wants_ntk;
    launch_.pairing = pairing, launch_.pass = selves ? own_pass() : kPairs;
    launch_.sums_each = sums_each(launch_.pass);
    for (Index first = 0; first < count; first += batch_) {
      launch_.first_pair = first, launch_.pairs = least(batch_, count - first);
      stream_->clear(launch_.sums, launch_.pairs * launch_.sums_each * sizeof(double));
      start_threads(ntk, kChoose, launch_.pairs * kWarp);
      each_launch(selves, [&](const Stage& head, Pass pass, bool, bool records) {
        const Grid<T> grid(header_, head, pass, ntk, records);
        launch_.stage = &head - stages_of(&header_), launch_.records = records;
        launch_.first_fold = selves && !records;
        launch_.folds = records ? 1 : folds_of(head, pass) - selves;
        launch_.groups = grid.groups;
        Index blocks = grid.blocks(Index{launch_.pairs} * launch_.folds);
        if (grid.canvas_bytes) {
          launch_.groups.canvases = canvases_;
          blocks = least(blocks, canvas_bytes_ / grid.canvas_bytes);
        }
        start(ntk, grid.kernel, blocks, grid.threads, grid.shared_bytes);
      });
      if (launch_.pass == kPairs) start_threads(ntk, kWrite, launch_.pairs);
    }
  }

  const Call& call_;
  const Header& header_;
  Arena arena_;
  Launch launch_;
  Stream* stream_ = nullptr;
  Index batch_, canvas_bytes_;
  T *row_tables_, *column_tables_;
  char* canvases_;
};

// The scratch starts with the doubts of one block, and the launchers take turns with the rest.
inline Index doubt_bytes(const Call& call, bool narrow) {
  const Index side = block_side(*call.header);
  if (!may_redo(*call.header, narrow)) return 0;
  return sizeof(Doubts) + least(side, call.n1) * least(side, call.n2) * sizeof(int);
}

inline Index scratch_bytes(const Call& call, bool narrow) {
  const bool wide = !narrow || may_redo(*call.header, narrow);
  return doubt_bytes(call, narrow) +
         most(narrow ? Launcher<float>(call, narrow, nullptr).bytes() : 0,
              wide ? Launcher<double>(call, narrow, nullptr).bytes() : 0);
}

inline void run_block(const Call& call, bool narrow, Stream& stream, const Header* header,
                      const Block& block) {
  void* scratch = static_cast<char*>(call.scratch) + doubt_bytes(call, narrow);
  Doubts* doubts = may_redo(*call.header, narrow) ? static_cast<Doubts*>(call.scratch) : nullptr;
  Doubts found{0};
  if (narrow) {
    if (doubts) stream.clear(doubts, sizeof(Doubts));
    Launcher<float>(call, narrow, scratch).run(stream, header, block, doubts, 0);
    if (doubts) stream.fetch(&found, doubts, sizeof found);
    if (!found.count) return;
  }
  Launcher<double>(call, narrow, scratch).run(stream, header, block, doubts, found.count);
}

// `header` is the device's copy of `call.header`.
inline void run_call(const Call& call, bool narrow, Stream& stream, const Header* header) {
  const Index side = block_side(*call.header), job = call.header->job;
  for (Index set = 0; set < call.sets; ++set) {
    for (Index column = 0; column < call.n2; column += side) {
      const Index end = job == kVariances ? 1 : job == kTriangle ? column + 1 : call.n1;
      for (Index row = 0; row < end && !stream.fault(); row += side) {
        run_block(call, narrow, stream, header,
                  {set, row, least(side, call.n1 - row), column, least(side, call.n2 - column)});
      }
    }
  }
}

}  // namespace
}  // namespace ntkbatch
