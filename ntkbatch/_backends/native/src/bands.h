// The order in which a stage takes its rows of offsets, and how few of a pool's rows are held.
//
// The rows d and -d are the level |d|. A pool's output level reads only the input levels near it.
// So a stage runs a band of levels at a time, and the next stage takes each pooled level as soon as
// it is complete. The pooled tensor of n^4 cells is never whole: a ring of rows of n^3 holds it.
// Levels rise from 0, because an example's variances come from there, and all others read them.
#pragma once

#include "offsets.h"

namespace ntkbatch {
namespace {

// The levels first <= |d| < end.
struct Band {
  Index first, end;
};

// The offsets of a band along one axis, in rising order.
struct BandOffsets {
  Index first, count, gap_at, gap;

  explicit BandOffsets(const OffsetRange& all)
      : first(all.first), count(all.count), gap_at(count), gap(0) {}
  explicit BandOffsets(const Band& band)
      : first(1 - band.end), gap_at(band.end - band.first), gap(most(2 * band.first - 1, 0)) {
    count = 2 * band.end - 1 - gap;
  }
  Index operator[](Index i) const { return first + i + (i < gap_at ? 0 : gap); }
};

// How the levels of a stage that ends in a pool lead to those of the next stage.
class PoolLevels {
 public:
  PoolLevels(const Stage& stage, Pass pass)
      : size_(stage.pool[0].size),
        unit_(stage.pool[0].stride * (&stage)[1].spacing[0]),
        inputs_(stage.reach[pass][0] + 1),
        outputs_((&stage)[1].reach[pass][0] + 1),
        cyclic_(stage.cyclic[0] || (&stage)[1].cyclic[0]) {}

  // The output levels that `band` is the first to add to, and those that it is the last to.
  Band begun(const Band& band) const { return {touched(band.first), touched(band.end)}; }
  Band completed(const Band& band) const { return {complete(band.first), complete(band.end)}; }

  // The input levels that lead to this many output levels.
  Index leading_to(Index outputs) const { return outputs * unit_; }
  // The most output levels that a band of this height has open at once.
  Index open(Index height) const {
    return cyclic_ ? outputs_ : least(ceil_div(height + 2 * size_ - 2, unit_), outputs_);
  }

 private:
  Index touched(Index end) const {
    return !end ? 0 : end >= inputs_ ? outputs_ : least((end + size_ - 2) / unit_ + 1, outputs_);
  }
  Index complete(Index end) const {
    if (end >= inputs_) return outputs_;
    return cyclic_ ? 0 : clamp(floor_div(end - size_, unit_) + 1, 0, outputs_);
  }

  Index size_, unit_, inputs_, outputs_;
  bool cyclic_;  // A circular image joins its nearest rows to its farthest, so all of them wait.
};

// The cells of the longest row of offsets in a stage's input.
inline Index row_cells(const Stage& stage, Pass pass) {
  return stage.in[0] * OffsetLayout(stage, pass, 1).length();
}

// The most levels that stage `s`, with those that resume from it, runs at once. It depends on the
// schedule alone, and so does the order of every sum.
inline Index band_height(const Header& header, int s) {
  constexpr Index kCells = 1 << 12;  // that a band adds to on each side of level 0
  const Stage* stages = stages_of(&header);
  Index height = stages[s].reach[kPairs][0] + 1;
  if (stages[s].cyclic[0]) return height;
  do {
    if (stages[s].sink != kPool) continue;
    Index outputs = most(kCells / row_cells(stages[s + 1], kPairs), 1);
    height = least(height, PoolLevels(stages[s], kPairs).leading_to(outputs));
  } while ((s = stages[s].next));
  return height;
}

// Where a tensor keeps the image of one offset, whose cells follow each other. With a `ring`, it
// holds that many rows on each side of row 0, which take turns in their places.
inline Index place(const OffsetLayout& down, const OffsetLayout& across, Index i, Index j,
                   Index ring = 0) {
  Index height = down.n - magnitude(i) * down.spacing;
  Index row = ring ? ((i < 0 ? ring : 0) + magnitude(i) % ring) * down.n : down.start(i);
  return row * across.length() + height * across.start(j);
}

// The cells of all offsets of a stage's input.
inline Index pooled_cells(const Stage& stage) {
  return OffsetLayout(stage, kPairs, 0).length() * OffsetLayout(stage, kPairs, 1).length();
}

// The room for the sums of a stage's pool, if the stage runs bands of `height`.
struct PooledRoom {
  Index ring, cells;

  PooledRoom(const Stage& stage, Index height) {
    const Stage& next = (&stage)[1];
    const Index whole = pooled_cells(next);
    ring = PoolLevels(stage, kPairs).open(height), cells = 2 * ring * row_cells(next, kPairs);
    if (cells >= whole) ring = 0, cells = whole;
  }
};

}  // namespace
}  // namespace ntkbatch
