// The steps of a convolutional network on the image of one offset: forwards onto a tape, and back.
#pragma once

#include "../image_steps.h"
#include "slopes.h"

namespace ntkbatch {
namespace {

// The cotangents of the two sides' tables, laid out as those are.
template <class T>
struct TableCotangents {
  Pack<T>*first, *second;
};

template <class T, bool Ntk>
class ReverseSteps {
  using V = Pack<T>;
  using One = Cell<T, Ntk>;
  using Back = Cotangent<T, Ntk>;
  using Forward = ImageSteps<T, Ntk, false>;
  using Table = Tables<T, false>;

 public:
  const Stage& stage;
  const Step& step;
  const Factors<T>& f;
  const Index* offset;
  Table table;

  Extent input(int axis) const {
    return {step.slide[axis].in, offset[axis] * step.spacing[axis], bool(stage.cyclic[axis])};
  }
  Extent output(int axis) const {
    const Slide& slide = step.slide[axis];
    return {slide.out, input(axis).offset / slide.stride, bool(stage.cyclic[axis])};
  }
  Index input_cells() const { return input(0).length * input(1).length; }
  Index output_cells() const { return output(0).length * output(1).length; }
  bool has_window() const {
    return step.slide[0].size * step.slide[0].stride * step.slide[1].size * step.slide[1].stride >
           1;
  }

  // Runs a step that is no sum, and keeps the sums over its window. With no `out`, only those.
  void record(const One* in, One* sums, One* out, One* line) const {
    static constexpr Factors<T> kIdentity = Forward::identity();
    Forward::run(Forward::code_for(kIdentity, kLinearRule), stage, step, kIdentity, offset, in,
                 sums, line, table);
    if (!out) return;
    const auto pointwise =
        (step.scaling ? Forward::scaling_code(step, offset) : Forward::code_for(f, f.rule))
            .pointwise;
    each_span([&](Index at, Index width, const Span& v, const Span& h, Index place1, Index place2) {
      pointwise(f, sums + at, out + at, width, v.length, h.length, table.at(place1, place2),
                step.slide[1].out, pixels());
    });
  }

  // Changes the cotangents of its output to those of its window's sums. `slopes` is how far the
  // derivatives of a table lie behind it. If `closes`, these cells are the variances themselves.
  void pull_pointwise(const One* sums, Back* image, const TableCotangents<T>& to, Index slopes,
                      bool closes, const Sensitivities* each, StepCotangents<V>& totals) const {
    if (step.scaling == kDropout) {
      if (!offset[0] && !offset[1]) pull_dropout(sums, image, totals);
    } else if (step.scaling) {
      pull_factors(sums, image, to);
      if (closes && step.scaling != kMask) pull_normalizers(image, to.first + step.table, totals);
    } else if (f.rule == kLinearRule) {
      AffineSums<T, Ntk> affine;
      for (Index i = 0, cells = output_cells(); i < cells; ++i) {
        image[i] = affine.pull(f, sums[i].part[One::kK], sums[i].part[One::kT], image[i]);
      }
      affine.add_to(totals);
    } else if (is_rectifier(f.rule)) {
      pull_activation(sums, image, to, closes, totals,
                      [&](const Midway<T, 1>& in, const V* first, const V* second, Back& back,
                          V& log_m, V& log1, V& log2) NTKBATCH_ALWAYS {
                        log1 = log2 = pull_rectifier(
                            f, {in.k, in.t, *first * *second, max(in.x, T(0))}, back, log_m);
                      });
    } else {
      const ListedSlopes<T> pull(f, each);
      pull_activation(sums, image, to, closes, totals,
                      [&](const Midway<T, 1>& in, const V* first, const V* second, Back& back, V&,
                          V& log1, V& log2) NTKBATCH_ALWAYS {
                        const auto out = pull({in.k,
                                               in.t,
                                               max(in.gap, T(0)),
                                               {first, first + slopes, pixels()},
                                               {second, second + slopes, pixels()}},
                                              back, totals);
                        back = back.of(out.k, out.t), log1 = out.first, log2 = out.second;
                      });
    }
  }

  // The transpose of the window's sum.
  void pull_window(const Back* sums, Back* in, Back* line) const {
    const Extent y = input(0), x = input(1);
    if (Forward::is_same3(step.slide[0], y) && Forward::is_same3(step.slide[1], x)) {
      return box3x3(sums, in, line, y.length, x.length);
    }
    const Index height = output(0).length, width = output(1).length;
    for (Index i = 0; i < y.length * x.length; ++i) in[i] = Back::zero();
    for (Index i = 0; i < height; ++i, sums += width) {
      for (Index j = 0; j < x.length; ++j) line[j] = Back::zero();
      for (Index j = 0; j < width; ++j) {
        each_tap(step.slide[1], x, j, [&](Index column) { line[column] += sums[j]; });
      }
      each_tap(step.slide[0], y, i, [&](Index row) {
        for (Index j = 0; j < x.length; ++j) in[row * x.length + j] += line[j];
      });
    }
  }

 private:
  Index pixels() const { return Index{step.slide[0].out} * step.slide[1].out; }

  // Calls visit(first cell, cells in a row, v, h, its places in the two tables).
  template <class Visit>
  NTKBATCH_INLINE void each_span(const Visit& visit) const {
    const Extent y = output(0), x = output(1);
    const Index stride = step.slide[1].out;
    for (const Span& v : y) {
      for (const Span& h : x) {
        visit(v.start * x.length + h.start, x.length, v, h,
              step.table + v.position1() * stride + h.position1(),
              step.table + v.position2() * stride + h.position2());
      }
    }
  }

  // Calls visit(cell, its places in the two tables).
  template <class Visit>
  NTKBATCH_INLINE void each_cell(const Visit& visit) const {
    const Index stride = step.slide[1].out;
    each_span([&](Index at, Index width, const Span& v, const Span& h, Index place1,
                  Index place2) NTKBATCH_ALWAYS {
      const Index height = v.length, length = h.length;
      for (Index i = 0; i < height; ++i, at += width, place1 += stride, place2 += stride) {
        for (Index j = 0; j < length; ++j) visit(at + j, place1 + j, place2 + j);
      }
    });
  }

  void pull_factors(const One* in, Back* image, const TableCotangents<T>& to) const {
    each_cell([&](Index at, Index place1, Index place2) NTKBATCH_ALWAYS {
      const V log_s = pull_factor(table.load1(place1) * table.load2(place2), in[at].part[One::kK],
                                  in[at].part[One::kT], image[at]);
      to.first[place1] += log_s, to.second[place2] += log_s;
    });
  }

  // Adds to the cotangents of the variances those of the factors that were made of them.
  void pull_normalizers(Back* image, const V* log_s, StepCotangents<V>& totals) const {
    V mean = T(0);
    for (Index i = 0; i < pixels(); ++i) {
      const V q = pull_normalizer(f, table.load2(step.table + i), log_s[i], totals);
      (step.scaling == kNormAll ? mean : image[i].part[0]) += q;
    }
    for (Index i = 0; i < pixels(); ++i) image[i].part[0] += mean * (T(1) / pixels());
  }

  void pull_dropout(const One* in, Back* image, StepCotangents<V>& totals) const {
    const V apart = abs(table.load1(kNumberPlace) - table.load2(kNumberPlace));
    const V gain = if_less(apart, f.scaling.one_set, f.scaling.gain, T(1));
    V log_gain = T(0);
    for (Index i = 0; i < pixels(); ++i) {
      log_gain += pull_factor(gain, in[i].part[One::kK], in[i].part[One::kT], image[i]);
    }
    totals.of[totals.kParameters] += if_less(apart, f.scaling.one_set, log_gain, T(0));
  }

  template <class Activation>
  NTKBATCH_INLINE void pull_activation(const One* sums, Back* image, const TableCotangents<T>& to,
                                       bool closes, StepCotangents<V>& totals,
                                       const Activation& activation) const {
    AffineSums<T, Ntk> affine;
    const Factors<T> own = f;  // A copy, which no store can change.
    const V *table1 = reinterpret_cast<const V*>(table.first), *table2 = table.second;
    V *const to1 = to.first, *const to2 = to.second;
    each_cell([&](Index at, Index place1, Index place2) NTKBATCH_ALWAYS {
      const One cell = sums[at];
      const V *first = table1 + place1, *second = table2 + place2;
      Back back = image[at];
      V log1, log2;
      activation(begin<kReluRule>(own, cell, Table{first->lanes(), second}, 0, 0), first, second,
                 back, affine.own, log1, log2);
      to1[place1] += log1, to2[place2] += log2;
      if (!Ntk && closes) back.part[0] += of_variance(to1[place1], *first);
      image[at] = affine.pull(own, cell.part[One::kK], cell.part[One::kT], back);
    });
    affine.add_to(totals);
  }

  template <class Visit>
  static NTKBATCH_INLINE void each_tap(const Slide& slide, const Extent& extent, Index i,
                                       const Visit& visit) {
    Index at = i * slide.stride - slide.before;
    for (int tap = 0; tap < slide.size; ++tap, at += slide.dilation) {
      if (at >= 0 && at < extent.length) {
        visit(at);
      } else if (slide.wraps) {
        visit(at - floor_div(at, extent.length) * extent.length);
      }
    }
  }

  // A 3x3 SAME window is its own transpose.
  static void box3x3(const Back* from, Back* to, Back* zeros, Index height, Index width) {
    for (Index j = 0; j < width; ++j) zeros[j] = Back::zero();
    for (Index i = 0; i < height; ++i, from += width, to += width) {
      const Back *above = i ? from - width : zeros, *below = i + 1 < height ? from + width : zeros;
      Back middle = above[0] + from[0] + below[0], left_two = middle;
      for (Index j = 1; j < width; ++j) {
        const Back right = above[j] + from[j] + below[j];
        to[j - 1] = left_two + right;
        left_two = middle + right, middle = right;
      }
      to[width - 1] = left_two;
    }
  }
};

}  // namespace
}  // namespace ntkbatch
