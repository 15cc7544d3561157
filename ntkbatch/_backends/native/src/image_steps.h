// The steps of a convolutional network, on the image of one offset, with a pair in each lane.
#pragma once

#include "offsets.h"
#include "scalings.h"
#include "shared_rules.h"
#include "workspace.h"

namespace ntkbatch {
namespace {

// A step with no window, or the rest of one whose window is summed. May run in place.
template <Rule R, class T, bool Ntk, class Table>
void pointwise(const Factors<T>& f, const Cell<T, Ntk>* in, Cell<T, Ntk>* out, Index cell_stride,
               Index height, Index width, Table table, Index table_stride, Index pixels) {
  constexpr int kN = kRegisters / 16;
  for (Index i = 0; i < height; ++i, in += cell_stride, out += cell_stride) {
    Table row = table.at(i * table_stride, i * table_stride);
    for (Index j = 0; j < width; j += kN) {
      const Index next = j + 1 < width;  // A last cell by itself takes both vectors.
      activate<R>(f, Cell<T, Ntk, kN>::load(in + j, next), row.at(j, j), next, pixels)
          .store(out + j, next);
    }
  }
}

template <class T, bool Ntk, bool OneRow>
struct ImageSteps {
  using One = Cell<T, Ntk>;
  using Table = Tables<T, OneRow>;

  // The same for a scaling. `Aligned` is for the offset 0.
  template <bool Drops, bool Aligned = false>
  static void scale(const Factors<T>& f, const One* in, One* out, Index cell_stride, Index height,
                    Index width, Table table, Index table_stride, Index pixels) {
    for (Index i = 0; i < height; ++i, in += cell_stride, out += cell_stride) {
      Table row = table.at(i * table_stride, i * table_stride);
      for (Index j = 0; j < width; ++j) {
        out[j] = Drops ? dropped(f, in[j], Aligned, row.at(j, j), 0, pixels)
                       : scaled(in[j], row.at(j, j), 0, pixels);
      }
    }
  }

  static void record_scalings(const Step& step, const Factors<T>& f, const One* in, One* out,
                              Pack<T>* table) {
    const Index height = step.slide[0].in, width = step.slide[1].in, pixels = height * width;
    auto variance = [&](int i, int j) { return in[i * width + j].part[0]; };
    Pack<T> mean = step.scaling == kNormAll ? mean_variance<T>(height, width, variance) : T(0);
    for (Index i = 0; i < pixels; ++i) {
      out[i].part[0] = record_scaling(step, f, in[i].part[0], mean, table, i, pixels);
    }
  }

  // N rows of a 3x3 SAME step. `above` holds the input row over them, and is left holding their
  // last; each output is stored after the last read of its input. So it may run in place.
  template <Rule R, int N>
  static NTKBATCH_INLINE void rows3x3(const Factors<T>& f, const One* in, One* out, One* above,
                                      const One* below, Index below_stride, Index width,
                                      Index offset, Table table, Index table_stride, Index pixels) {
    using Cells = Cell<T, Ntk, N>;
    auto column = [&](Index j) NTKBATCH_ALWAYS {
      Cells sums;
      NTKBATCH_UNROLL for (int i = 0; i < One::kParts; ++i) {
        Pack<T> last = in[(N - 1) * width + j].part[i];
        Pack<T> shared = N == 2 ? in[j].part[i] + last : last;
        Pack<T> top = shared + above[j].part[i], under = below[j * below_stride].part[i];
        sums.part[i].v[0] = (N == 2 ? top : top + under).v[0];
        if (N == 2) sums.part[i].v[N - 1] = (shared + under).v[0];
        above[j].part[i] = last;
      }
      return sums;
    };
    Cells middle = column(0), left_two = Cells::padding(offset) + middle;
    auto start = [&](Index j, const Cells& right) NTKBATCH_ALWAYS {
      Cells box = left_two + right;
      left_two = middle + right, middle = right;
      return begin<R>(f, box, table.at(j, j), table_stride, pixels);
    };
    // Each column is finished while the next one's division is under way.
    Midway<T, N> previous = start(0, width > 1 ? column(1) : Cells::padding(offset));
    auto advance = [&](Index j, const Cells& right) NTKBATCH_ALWAYS {
      Midway<T, N> next = start(j, right);
      finish<R, Ntk>(f, previous).store(out + j - 1, width);
      previous = next;
    };
    for (Index j = 1; j + 1 < width; ++j) advance(j, column(j + 1));
    if (width > 1) advance(width - 1, Cells::padding(offset));
    finish<R, Ntk>(f, previous).store(out + width - 1, width);
  }

  template <Rule R>
  static void same3x3(const Factors<T>& f, const One* in, One* out, One* above, const Extent& y,
                      const Extent& x, Table table, Index table_stride, Index pixels) {
    constexpr int kN = kRegisters / 16;
    const Index width = x.length;
    const One edge = One::padding(y.offset);
    for (Index j = 0; j < width; ++j) above[j] = edge;
    Index i = 0;
    for (; i + kN <= y.length; i += kN) {
      bool last = i + kN == y.length;
      rows3x3<R, kN>(f, in + i * width, out + i * width, above,
                     last ? &edge : in + (i + kN) * width, !last, width, x.offset,
                     table.at(i * table_stride, i * table_stride), table_stride, pixels);
    }
    if (kN > 1 && i < y.length) {
      rows3x3<R, 1>(f, in + i * width, out + i * width, above, &edge, 0, width, x.offset,
                    table.at(i * table_stride, i * table_stride), table_stride, pixels);
    }
  }

  // Output `i` of a window along one axis, over cells that lie `stride` apart.
  static NTKBATCH_INLINE One window_sum(const One* in, Index stride, const Slide& slide,
                                        const Extent& extent, Index i) {
    const Index apart = slide.dilation;
    Index first = i * slide.stride - slide.before, end = first + (slide.size - 1) * apart + 1;
    One sum = One::padding(0);
    if (first < 0 || end > extent.length) {
      if (slide.wraps) {
        while (first < 0) first += extent.length;
        for (int tap = 0; tap < slide.size; ++tap, first += apart) {
          while (first >= extent.length) first -= extent.length;
          sum = sum + in[first * stride];
        }
        return sum;
      }
      sum = One::padding(extent.offset), end = least(end, extent.length);
      while (first < 0) first += apart;
    }
    for (; first < end; first += apart) sum = sum + in[first * stride];
    return sum;
  }

  // Row `i` of any window's sums, through the scratch row `line`.
  static void window_row(const Step& step, const One* in, const Extent& y, const Extent& x, Index i,
                         One* line, One* out, Index width) {
    const One* sums = in + i * step.slide[0].stride * x.length;
    if (step.slide[0].size > 1) {
      for (Index j = 0; j < x.length; ++j)
        line[j] = window_sum(in + j, x.length, step.slide[0], y, i);
      sums = line;
    }
    for (Index j = 0; j < width; ++j) out[j] = window_sum(sums, 1, step.slide[1], x, j);
  }

  static bool is_same3(const Slide& slide, const Extent& extent) {
    return slide.size == 3 && slide.stride == 1 && slide.before == 1 && !slide.wraps &&
           slide.dilation == 1 && extent.count == 1;
  }

  // The code for one rule. Without `same3x3`, the window's sums are a pass of their own.
  struct Code {
    decltype(&ntkbatch::pointwise<kLinearRule, T, Ntk, Table>) pointwise;
    decltype(&ImageSteps::same3x3<kLinearRule>) same3x3;
  };

  static Code code_for(const Factors<T>& f, Rule chosen) {
    Code code{};
    with_rule(chosen, [&](auto rule) NTKBATCH_ALWAYS {
      constexpr Rule kRule = looped<decltype(rule)::kRule>(Ntk);
      code.pointwise = pointwise<kRule, T, Ntk, Table>;
      if constexpr (kRule == kErfRule) {
        if (!Ntk || f.follows_listed) code.same3x3 = same3x3<kPlainErfRule>;
      } else if constexpr (kRule < kSharedRule) {
        constexpr Rule kIfTied = Ntk && kRule == kAcuteRule ? kTiedRule : kRule;
        bool tied = f.ntk_gain == f.w_var && f.ntk_bias == f.b_var;
        code.same3x3 = tied ? same3x3<kIfTied> : same3x3<kRule>;
      }
    });
    return code;
  }

  static Code scaling_code(const Step& step, const Index* offset) {
    if (step.scaling != kDropout) return {scale<false>, nullptr};
    return {offset[0] || offset[1] ? scale<true> : scale<true, true>, nullptr};
  }

  static constexpr Factors<T> identity() {
    Factors<T> f{};
    f.w_var = f.short_w_var = 1;
    return f;
  }

  // A whole step but a sum. `offset` is its stage's output offset.
  static void run(const Code& code, const Stage& stage, const Step& step, const Factors<T>& f,
                  const Index* offset, const One* in, One* out, One* line, Table table) {
    const Slide &down = step.slide[0], &across = step.slide[1];
    Extent y(down.in, offset[0] * step.spacing[0], stage.cyclic[0]);
    Extent x(across.in, offset[1] * step.spacing[1], stage.cyclic[1]);
    Index stride = across.out, pixels = down.out * stride;
    auto corner = [&](const Span& v, const Span& h, Index row) {
      return table.at(step.table + (v.position1() + row) * stride + h.position1(),
                      step.table + (v.position2() + row) * stride + h.position2());
    };
    if (is_same3(down, y) && is_same3(across, x)) {
      static constexpr Factors<T> kIdentity = identity();
      const Table start = corner(y.spans[0], x.spans[0], 0);
      if (code.same3x3) return code.same3x3(f, in, out, line, y, x, start, stride, pixels);
      same3x3<kLinearRule>(kIdentity, in, out, line, y, x, start, stride, pixels);
      return code.pointwise(f, out, out, x.length, y.length, x.length, start, stride, pixels);
    }

    Extent y_out(down.out, y.offset / down.stride, stage.cyclic[0]);
    Extent x_out(across.out, x.offset / across.stride, stage.cyclic[1]);
    Index width = x_out.length;
    bool slides = down.size * down.stride * across.size * across.stride > 1;
    for (const Span& v : y_out) {
      for (Index row = 0, rows = slides ? 1 : v.length; row < v.length; row += rows) {
        Index at = (v.start + row) * width;
        if (slides) window_row(step, in, y, x, v.start + row, line, out + at, width);
        for (const Span& h : x_out) {
          code.pointwise(f, (slides ? out : in) + at + h.start, out + at + h.start, width, rows,
                         h.length, corner(v, h, row), stride, pixels);
        }
      }
    }
  }

  // Runs a stage's steps up to `end`. With `record`, which is for an example against itself at
  // offset 0, activations fill that table instead of reading one.
  static void run_stage(const Header& header, const Stage& stage, int end,
                        const Factors<T>* factors, const Index* offset, One* const* buffers,
                        One* line, Table table, Pack<T>* record_in) {
    for (int s = stage.first_step; s < end; ++s) {
      const Step& step = steps_of(&header)[s];
      const Factors<T>& f = factors[s];
      const One* in = buffers[step.source];
      One* out = buffers[step.target];
      if (step.addend >= 0) {
        Index cells =
            Extent(step.slide[0].in, offset[0] * step.spacing[0], stage.cyclic[0]).length *
            Extent(step.slide[1].in, offset[1] * step.spacing[1], stage.cyclic[1]).length;
        for (Index i = 0; i < cells; ++i) out[i] = in[i] + buffers[step.addend][i];
        continue;
      }
      if (step.scaling) {
        if (!Ntk && record_in) {
          record_scalings(step, f, in, out, record_in);
        } else {
          run(scaling_code(step, offset), stage, step, f, offset, in, out, line, table);
        }
        continue;
      }
      run(code_for(f, record_in ? kLinearRule : f.rule), stage, step, f, offset, in, out, line,
          table);
      if (record_in && f.rule != kLinearRule) {
        Index pixels = Index{step.slide[0].out} * step.slide[1].out;
        for (Index i = 0; i < pixels; ++i) {
          out[i].part[0] = record(f, out[i].part[0], record_in + step.table + i, pixels);
        }
      }
    }
  }
};

}  // namespace
}  // namespace ntkbatch
