// What crosses from the host to a kernel: plain data, which every kernel takes by value.
#pragma once

#include "folds.h"

namespace ntkbatch {

// In the order of `KERNELS` in gpu.py.
enum Kernel { kPrepare, kFill, kChoose, kStrips, kCells, kWrite, kKernels };

constexpr int kWarp = 32, kMostThreads = 512;
template <class T>
constexpr int kStripRows = 32 / sizeof(T);  // What a thread's registers hold.
// A strip's sums read a cell beyond each end. Two such columns of padding start the shared memory.
constexpr int kPaddingCells = 2 * (kStripRows<float> + 2);

// Consecutive examples of one set, with a table for each.
struct Examples {
  const void* x;  // the first of them
  void* tables;
  Index first;
  int count;
};

// Which pairs of a block of rows and columns there are.
enum Pairing { kEveryPair, kUpperTriangle, kEachWithItself, kDoubtfulPairs };

struct PairState {
  int row, column;
  bool differ, near_multiple;
};

// The pairs in which float32 may have lost an angle. Their numbers follow it.
struct Doubts {
  int count;
};

// The quotient of two numbers whose product is under 2^31, by one multiplication.
struct Divisor {
  std::uint32_t reciprocal;

  static constexpr Divisor of(int d) { return {std::uint32_t(ceil_div(Index{1} << 31, d))}; }
  constexpr int into(int n) const { return std::uint64_t(2u * n) * reciprocal >> 32; }
};

enum Window { kOwnCell, kSame3x3, kAnyWindow };

// How a step reads its input. The steps from it up to `run_end` have outputs of one shape.
struct Reading {
  Window window;
  int run_end;
};

// Where a stage's sink adds up, among a pair's sums. These are doubles in either precision, so that
// the order in which threads add float32 numbers doesn't show.
struct Outlet {
  Index place;
  Divisor stride[2], spacing[2];  // of its pool, and of the next stage's offsets
};

// From its place on. A pool has K, and T if it is wanted, for each cell.
enum Sum { kMargin, kSumK, kSumLow, kSumG, kSumT, kMeanSums, kPooledSums = kSumK };

// How groups of threads lie over canvases. A group takes one fold of one pair at a time.
struct Groups {
  int across_bits, down_bits;  // a group is 2^across_bits threads wide, and so on
  int pitch;                   // in cells, from one column of strips or row of cells to the next
  int buffer_cells, buffers;
  void* canvases;  // null for shared memory
};

struct Launch {
  const Header* header;
  bool narrow;  // whether the operands and results are float32
  const void* coefficients;
  void *factors, *faults;
  Reading* readings;
  Outlet* outlets;  // (passes, stages)
  Examples rows, columns;

  // A batch of pairs.
  Pairing pairing;
  Pass pass;
  int first_pair, pairs;
  PairState* states;
  double* sums;
  Index sums_each;
  Doubts* doubts;  // null if nothing will be computed again

  // Joined stages.
  int stage, first_fold, folds;
  bool records;
  Groups groups;

  void *nngp, *ntk;  // this set's, or null
  Index n1, n2;
};

namespace {

// How many sums the sink of `stage` needs.
NTKBATCH_SHARED Index sums_of(const Stage& stage, Pass pass, bool ntk) {
  if (stage.sink != kPool) return kMeanSums;
  const Stage& next = (&stage)[1];
  if (next.reach[pass][0] < 0) return 0;
  Index cells = OffsetLayout(next, pass, 0).length() * OffsetLayout(next, pass, 1).length();
  return kPooledSums + cells * (1 + ntk);
}

}  // namespace
}  // namespace ntkbatch
