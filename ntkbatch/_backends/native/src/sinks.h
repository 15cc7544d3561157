// How a stage ends: the images of its offsets are summed into a pooled tensor, or into one mean.
#pragma once

#include "bands.h"
#include "image_steps.h"

namespace ntkbatch {
namespace {

// The part of a pooling window that joins an input offset d to an output offset D: the taps a
// with a + d - stride D also in the window. Output cell i sums `size` cells from first(i).
struct Overlap {
  Index stride, shift, size, length, limit;

  Overlap(const Slide& slide, const Span& span, Index to) {
    Index slip = span.offset - to * slide.stride;
    stride = slide.stride, size = slide.size - magnitude(slip);
    shift = most(0, -to) * stride - slide.before + most(0, -slip) - span.position1();
    length = slide.out - magnitude(to), limit = span.length;
  }
  Index first(Index i) const { return most(i * stride + shift, 0); }
  Index end(Index i) const { return least(i * stride + shift + size, limit); }
  bool small_and_inside() const {
    return size <= 2 && shift >= 0 && (length - 1) * stride + shift + size <= limit;
  }
};

// Calls visit(down, across, its place) for each output offset that an input's spans touch.
template <class Visit>
NTKBATCH_INLINE void each_overlap(const Stage& stage, Pass pass, const Span& v, const Span& h,
                                  Index ring, const Visit& visit) {
  const OffsetLayout layouts[2] = {{(&stage)[1], pass, 0}, {(&stage)[1], pass, 1}};
  Index low[2], high[2];
  for (int axis = 0; axis < 2; ++axis) {
    const Slide& slide = stage.pool[axis];
    Index d = axis ? h.offset : v.offset, unit = slide.stride * layouts[axis].spacing;
    low[axis] = most(-layouts[axis].reach, floor_div(d - slide.size, unit) + 1);
    high[axis] = least(layouts[axis].reach, floor_div(d + slide.size - 1, unit));
  }
  for (Index a = low[0]; a <= high[0]; ++a) {
    const Overlap down(stage.pool[0], v, a * layouts[0].spacing);
    for (Index b = low[1]; b <= high[1]; ++b) {
      const Overlap across(stage.pool[1], h, b * layouts[1].spacing);
      visit(down, across, place(layouts[0], layouts[1], a, b, ring));
    }
  }
}

// What turns the sums of a stage's pool into means: a factor for each axis, at cell i of a span.
template <class T>
NTKBATCH_INLINE T pool_share(const Stage& stage, int axis, const Span& span, Index i) {
  const Slide& slide = stage.pool[axis];
  if (!stage.normalize_edges) return T(1) / (T(slide.size) * slide.size);
  return T(1) /
         (taps_inside(slide, span.position1() + i) * taps_inside(slide, span.position2() + i));
}

template <class T, bool Ntk>
struct Sinks {
  using V = Pack<T>;
  using One = Cell<T, Ntk>;
  static constexpr int kKept = Ntk ? 2 : 1;  // A pooled cell is K, then T if it is wanted.

  static void add_up(const One* image, Index cells, Total<T>& total) {
    constexpr Index kRun = 16;  // Short sums round less.
    Total<T> sum;
    for (Index i = 0; i < cells;) {
      One run = One::padding(0);
      for (Index end = least(i + kRun, cells); i < end; ++i) run = run + image[i];
      sum += {run.part[One::kK], T(0), run.part[One::kG], run.part[One::kT]};
    }
    total += sum;
  }

  template <int Height, int Width>
  static void add_small_windows(const One* image, Index stride, Overlap down, Overlap across,
                                V* to) {
    for (Index i = 0; i < down.length; ++i) {
      const One* cells = image + (i * down.stride + down.shift) * stride + across.shift;
      for (Index j = 0; j < across.length; ++j, cells += across.stride, to += kKept) {
        One sum = Width == 2 ? cells[0] + cells[1] : cells[0];
        if (Height == 2)
          sum = sum + (Width == 2 ? cells[stride] + cells[stride + 1] : cells[stride]);
        to[0] += sum.part[One::kK];
        if (Ntk) to[kKept - 1] += sum.part[One::kT];
      }
    }
  }

  static void add_windows(const One* image, Index stride, Overlap down, Overlap across, V* to) {
    if (down.small_and_inside() && across.small_and_inside()) {
      auto add = down.size == 1
                     ? (across.size == 1 ? add_small_windows<1, 1> : add_small_windows<1, 2>)
                     : (across.size == 1 ? add_small_windows<2, 1> : add_small_windows<2, 2>);
      return add(image, stride, down, across, to);
    }
    for (Index i = 0; i < down.length; ++i) {
      for (Index j = 0; j < across.length; ++j, to += kKept) {
        V k = T(0), t = T(0);
        for (Index row = down.first(i); row < down.end(i); ++row) {
          const One* cells = image + row * stride;
          for (Index c = across.first(j); c < across.end(j); ++c) {
            k += cells[c].part[One::kK], t += cells[c].part[One::kT];
          }
        }
        to[0] += k;
        if (Ntk) to[kKept - 1] += t;
      }
    }
  }

  // Adds one offset's image to the sums of every output offset that it touches.
  static void pool(const Stage& stage, Pass pass, const One* image, Index stride, const Span& v,
                   const Span& h, V* output, Index ring = 0) {
    each_overlap(stage, pass, v, h, ring, [&](Overlap down, Overlap across, Index at) {
      add_windows(image, stride, down, across, output + at * kKept);
    });
  }
};

}  // namespace
}  // namespace ntkbatch
