// The geometry of one offset: the entries K[p, p + d] for one displacement d between positions.
//
// A convolution couples only entries of one offset, so each is an image of its own. Along an axis
// of length n that image has n - |d| cells, and cell i pairs positions i and i + |d|.
#pragma once

#include "workspace.h"

namespace ntkbatch {
namespace {

// Cells of an offset's image that follow each other along one axis, at one displacement.
struct Span {
  Index offset, start, length;

  Index position1() const { return most(0, -offset); }
  Index position2() const { return most(0, offset); }
};

// Circular padding joins the offsets d and d - n into one image of n cells, in two spans.
struct Extent {
  Index length, offset;
  int count;
  Span spans[2];

  Extent(Index n, Index d, bool cyclic) : length(n - magnitude(d)), offset(d), count(1) {
    spans[0] = {d, 0, length};
    if (cyclic && d) spans[1] = {d - n, length, d}, length = n, count = 2;
  }
  const Span* begin() const { return spans; }
  const Span* end() const { return spans + count; }
};

// The offsets that a stage visits along one axis, as it outputs them.
struct OffsetRange {
  Index first, count;

  OffsetRange(const Stage& stage, Pass pass, int axis) {
    Index reach = stage.reach[pass][axis];
    bool cyclic = stage.cyclic[axis] && reach;
    first = cyclic ? 0 : -reach;
    count = cyclic ? stage.pool[axis].in : 2 * reach + 1;
  }
};

// Where a stage's input keeps each offset along one axis: end to end, from the most negative.
struct OffsetLayout {
  Index n, spacing, reach;

  OffsetLayout(Index n, Index spacing, Index reach) : n(n), spacing(spacing), reach(reach) {}
  OffsetLayout(const Stage& stage, Pass pass, int axis)
      : OffsetLayout(stage.in[axis], stage.spacing[axis], stage.reach[pass][axis]) {}

  // The cells before the offset `index * spacing`.
  Index start(Index index) const {
    Index negative = reach * (reach + 1) / 2;
    Index shortfall =
        index <= 0 ? negative - index * (index - 1) / 2 : negative + index * (index - 1) / 2;
    return (index + reach) * n - spacing * shortfall;
  }
  Index length() const { return start(reach + 1); }
};

constexpr Index floor_div(Index a, Index b) { return (a >= 0 ? a : a - b + 1) / b; }

// How many of a window's taps at output `i` are inside the input.
inline Index taps_inside(const Slide& slide, Index i) {
  Index first = i * slide.stride - slide.before;
  return least(first + slide.size, slide.in) - most(first, 0);
}

}  // namespace
}  // namespace ntkbatch
