// The geometry of one offset: the entries K[p, p + d] for one displacement d between positions.
//
// A convolution couples only entries of one offset, so each is an image of its own. Along an axis
// of length n that image has n - |d| cells, and cell i pairs positions i and i + |d|.
#pragma once

#include "call.h"

namespace ntkbatch {
namespace {

// Cells of an offset's image that follow each other along one axis, at one displacement.
struct Span {
  Index offset, start, length;

  constexpr Index position1() const { return most(0, -offset); }
  constexpr Index position2() const { return most(0, offset); }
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
template <class Integer>
struct Layout {
  Integer n, spacing, reach;

  constexpr Layout(const Stage& stage, Pass pass, int axis)
      : n(stage.in[axis]), spacing(stage.spacing[axis]), reach(stage.reach[pass][axis]) {}

  // The cells before the offset `index * spacing`.
  constexpr Integer start(Integer index) const {
    Integer negative = reach * (reach + 1) >> 1, since_zero = index * (index - 1) >> 1;
    return (index + reach) * n - spacing * (negative + (index <= 0 ? -since_zero : since_zero));
  }
  constexpr Integer length() const { return start(reach + 1); }
};
using OffsetLayout = Layout<Index>;

constexpr Index floor_div(Index a, Index b) { return (a >= 0 ? a : a - b + 1) / b; }

// How many of a window's taps at output `i` are inside the input.
constexpr Index taps_inside(const Slide& slide, Index i) {
  Index first = i * slide.stride - slide.before;
  return least(first + slide.size, slide.in) - most(first, 0);
}

}  // namespace
}  // namespace ntkbatch
