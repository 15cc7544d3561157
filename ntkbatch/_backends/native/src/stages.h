// One vector of pairs through a convolutional network: band by band, and offset by offset.
#pragma once

#include "sinks.h"

namespace ntkbatch {
namespace {

// What one thread needs for one offset.
template <class T>
struct ThreadBuffers {
  Pack<T>** buffers;
  Pack<T>* line;
};

// The places in `Carry::totals`: the mean, then its parts.
enum Part { kMean, kRecorded, kFirstTask };

// What the sink of one stage leaves for the next, for one vector of pairs.
template <class T>
struct Carry {
  Pack<T>* sums;     // of a pool, laid out by `place`
  Index ring;        // 0 if all of those are held
  Total<T>* totals;  // of a mean
};

// The most tasks that a band of this stage has. Each adds up its own part of a mean.
inline Index tasks_of(const Stage& stage, Pass pass) {
  return most(OffsetRange(stage, pass, 0).count, OffsetRange(stage, pass, 1).count);
}

inline bool reaches(const std::int32_t* reach, const Index* offset) {
  return magnitude(offset[0]) <= reach[0] && magnitude(offset[1]) <= reach[1];
}

template <class T, bool Ntk, bool OneRow>
class Stages {
  using V = Pack<T>;
  using One = Cell<T, Ntk>;
  using Steps = ImageSteps<T, Ntk, OneRow>;
  static constexpr int kKept = Sinks<T, Ntk>::kKept;

 public:
  const Header& header;
  const Factors<T>* factors;
  Tables<T, OneRow> table;
  Pass pass;
  V* record_in;             // the table to fill, if both sides are the same examples
  const Carry<T>* carries;  // one for each stage
  bool* doubtful;           // set if an angle that a Relu reads may have been lost to rounding
  const ThreadBuffers<T>* threads;

  // Leaves each output's K and T as its last stage's mean. The team shares the offsets; with none,
  // `worker` takes them all.
  void run(Team* team, int worker) const {
    const Stage* stages = stages_of(&header);
    if (Ntk && has_relu(header, 0) && nearly_scaled()) *doubtful = true;
    V differ = T(1);
    for (int s = 1; Ntk && s < header.stages; ++s) {
      if (stages[s].variances < 0) continue;
      differ = difference();
      break;
    }
    run_levels(0, {0, stages->reach[pass][0] + 1}, differ, team, worker);
  }

  // Zero in the lanes whose two examples are equal.
  V difference() const {
    V total = T(0);
    for (Index i = 0, count = features_of(&header); i < count; ++i) {
      total += abs(table.load1(kInputPlace + i) - table.load2(kInputPlace + i));
    }
    return total;
  }

  // Whether in any lane one example is nearly a multiple of the other.
  bool nearly_scaled() const {
    const Stage& stage = *stages_of(&header);
    const NearMultiple<T> multiple(table);
    V excess = -multiple.slack;
    for (Index i = 0; i < Index{stage.in[0]} * stage.in[1] * header.channels; ++i) {
      if (!any_less(excess, T(0))) return false;
      excess =
          max(multiple.excess(table.load1(kInputPlace + i), table.load2(kInputPlace + i)), excess);
    }
    return any_less(excess, T(0));
  }

  void doubt(const Stage& stage, const V& differ, const V& margin) const {
    if (any_less(if_less(T(0), differ, margin, T(0)), T(0)) && has_relu(header, stage.first_step)) {
      *doubtful = true;
    }
  }

  // Calls visit(index, stage) for stage `s` and for those that resume from it.
  template <class Visit>
  NTKBATCH_INLINE void each_joined(int s, const Visit& visit) const {
    do visit(s, stages_of(&header)[s]);
    while ((s = stages_of(&header)[s].next));
  }

  // Whether a stage reads what the sink of stage `s` leaves.
  bool is_read(int s) const {
    const Stage* stages = stages_of(&header);
    return s + 1 < header.stages && !stages[s + 1].resumes && stages[s + 1].reach[pass][0] >= 0;
  }

  // Takes `levels` through joined stages, and whatever that completes through the later ones.
  void run_levels(int first, const Band& levels, const V& differ, Team* team, int worker) const {
    const Stage& head = stages_of(&header)[first];
    const Index height = band_height(header, first);
    for (Index level = levels.first; level < levels.end; level += height) {
      const Band band{level, least(level + height, levels.end)};
      each_joined(first, [&](int s, const Stage&) { clear_sink(head, s, band, team, worker); });
      run_band(first, band, differ, team, worker);
      each_joined(first, [&](int s, const Stage& stage) {
        Band next{0, 1};
        if (stage.sink == kPool) {
          next = PoolLevels(stage, pass).completed(band);
        } else if (band.end > head.reach[pass][0]) {
          Total<T>* totals = carries[s].totals;
          totals[kMean] = totals[kRecorded];
          for (Index i = 0; i < tasks_of(head, pass); ++i) totals[kMean] += totals[kFirstTask + i];
        } else {
          return;
        }
        if (is_read(s)) run_levels(s + 1, next, differ, team, worker);
      });
    }
  }

  // Zeroes the sums that `band` is the first to add to.
  void clear_sink(const Stage& head, int s, const Band& band, Team* team, int worker) const {
    const Stage& stage = stages_of(&header)[s];
    const Carry<T>& carry = carries[s];
    if (stage.sink != kPool) {
      for (Index i = kRecorded; !band.first && i < kFirstTask + tasks_of(head, pass); ++i) {
        carry.totals[i] = {};
      }
      return;
    }
    const Band begun = PoolLevels(stage, pass).begun(band);
    if (!is_read(s) || begun.first == begun.end) return;
    const OffsetLayout down((&stage)[1], pass, 0), across((&stage)[1], pass, 1);
    const BandOffsets rows(begun);
    for_each(team, worker, rows.count, [&](Index i, int) {
      V* sums = carry.sums + place(down, across, rows[i], -across.reach, carry.ring) * kKept;
      Index cells = (down.n - magnitude(rows[i]) * down.spacing) * across.length();
      for (Index j = 0; j < cells * kKept; ++j) sums[j] = T(0);
    });
  }

  void run_band(int first, const Band& band, const V& differ, Team* team, int worker) const {
    const Stage& head = stages_of(&header)[first];
    const BandOffsets offsets[2] = {
        head.cyclic[0] ? BandOffsets(OffsetRange(head, pass, 0)) : BandOffsets(band),
        BandOffsets(OffsetRange(head, pass, 1))};
    const int outer = offsets[0].count < offsets[1].count, inner = 1 - outer;
    const Index tasks = offsets[outer].count;

    // Offsets whose pooled sums meet go to different rounds, so no two threads add to one cell.
    Index rounds = 1;
    each_joined(first, [&](int s, const Stage& stage) {
      if (stage.sink != kPool || !is_read(s)) return;
      rounds = most(rounds, least(2 * stage.pool[outer].size - 1, tasks));
    });
    while (head.cyclic[outer] && tasks % rounds) ++rounds;

    const Index zero[2] = {0, 0};
    // The other offsets read what this one records.
    if (record_in && !band.first) run_offset(first, zero, differ, worker, record_in, kRecorded);
    auto run_part = [&](Index part, int w) {
      Index offset[2];
      offset[outer] = offsets[outer][part];
      for (Index i = 0; i < offsets[inner].count; ++i) {
        offset[inner] = offsets[inner][i];
        if (record_in && !offset[0] && !offset[1]) continue;
        run_offset(first, offset, differ, w, nullptr, kFirstTask + part);
      }
    };
    for_each_in_rounds(team, worker, tasks, rounds, run_part);
  }

  // Takes one offset through joined stages and into their sinks. Means are added up in `part`.
  void run_offset(int first, const Index* offset, const V& differ, int worker, V* record,
                  Index part) const {
    One* const* buffers = reinterpret_cast<One* const*>(threads[worker].buffers);
    One* line = reinterpret_cast<One*>(threads[worker].line);
    load(first, offset, differ, buffers[0], record);
    each_joined(first, [&](int s, const Stage& stage) {
      if (!reaches(stage.reach[pass], offset)) return;
      bool sinks = reaches(stage.own_reach[pass], offset);
      Steps::run_stage(header, stage, sinks ? stage.end_step : stage.tail_step, factors, offset,
                       buffers, line, table, record);
      if (!sinks) return;
      const One* image = buffers[stage.result];
      Extent y(stage.pool[0].in, offset[0], stage.cyclic[0]);
      Extent x(stage.pool[1].in, offset[1], stage.cyclic[1]);
      if (stage.sink != kPool) {
        Sinks<T, Ntk>::add_up(image, y.length * x.length, carries[s].totals[part]);
      } else if (is_read(s)) {
        for (const Span& v : y) {
          for (const Span& h : x)
            Sinks<T, Ntk>::pool(stage, pass, image + v.start * x.length + h.start, x.length, v, h,
                                carries[s].sums, carries[s].ring);
        }
      }
    });
  }

  // The input of stage `s` at one offset: from the examples, or from the carry before it.
  void load(int s, const Index* offset, const V& unequal, One* image, V* record) const {
    const Stage& stage = stages_of(&header)[s];
    const V differ = Ntk ? differ_at(header, stage, factors, table, unequal) : unequal;
    if (s && (&stage)[-1].sink != kPool) {
      V margin = T(0);
      *image = mean_cell<Ntk>(stage, carries[s - 1].totals[kMean], table, differ, record, margin);
      return doubt(stage, differ, margin);
    }
    Extent y(stage.in[0], offset[0] * stage.spacing[0], stage.cyclic[0]);
    Extent x(stage.in[1], offset[1] * stage.spacing[1], stage.cyclic[1]);
    for (const Span& v : y) {
      for (const Span& h : x) {
        One* cells = image + v.start * x.length + h.start;
        if (s == 0) {
          auto channels = header.channels == 1   ? &Stages::load_input<1>
                          : header.channels == 3 ? &Stages::load_input<3>
                                                 : &Stages::load_input<0>;
          (this->*channels)(stage, v, h, cells, x.length);
        } else {
          load_pooled(s, v, h, differ, cells, x.length);
        }
      }
    }
    for (Index i = 0; record && stage.variances >= 0 && i < y.length * x.length; ++i) {
      record[stage.variances + i] = image[i].part[One::kK];
    }
  }

 private:
  // Grey and colour images have their few channels unrolled; 0 stands for any number.
  template <int Channels>
  void load_input(const Stage& stage, const Span& v, const Span& h, One* cells,
                  Index stride) const {
    constexpr Index kDepth = 64;  // Short sums round less.
    const Index channels = Channels ? Channels : header.channels;
    const T scale = 1.0 / channels;
    for (Index i = 0; i < v.length; ++i, cells += stride) {
      auto row =
          table.at(kInputPlace + ((v.position1() + i) * stage.in[1] + h.position1()) * channels,
                   kInputPlace + ((v.position2() + i) * stage.in[1] + h.position2()) * channels);
      for (Index j = 0, length = h.length; j < length; ++j) {
        V k = T(0), g = T(0);
        for (Index first = 0; first < channels; first += kDepth) {
          V product = T(0), square = T(0);
          const Index end = least(first + kDepth, channels);
          _Pragma("GCC unroll 3") for (Index c = first; c < end; ++c) {
            V a = row.load1(j * channels + c), b = row.load2(j * channels + c);
            product = fma(a, b, product), square = fma(a - b, a - b, square);
          }
          k = first ? k + product : product, g = first ? g + square : square;
        }
        if (Ntk) cells[j].part[One::kG] = g * (scale / 2), cells[j].part[One::kT] = T(0);
        cells[j].part[One::kK] = k * scale;
      }
    }
  }

  void load_pooled(int s, const Span& v, const Span& h, const V& differ, One* cells,
                   Index stride) const {
    const Stage &stage = stages_of(&header)[s], &before = (&stage)[-1];
    OffsetLayout down(stage, pass, 0), across(stage, pass, 1);
    const V* from = carries[s - 1].sums;
    from += kKept * place(down, across, v.offset / down.spacing, h.offset / across.spacing,
                          carries[s - 1].ring);
    V apart = v.offset || h.offset ? V(1) : differ, total_k = T(0), total_g = T(0);
    for (Index i = 0; i < v.length; ++i, cells += stride) {
      auto row = table.at(stage.variances + (v.position1() + i) * stage.in[1] + h.position1(),
                          stage.variances + (v.position2() + i) * stage.in[1] + h.position2());
      T row_scale = pool_share<T>(before, 0, v, i);
      for (Index j = 0; j < h.length; ++j, from += kKept) {
        T share = row_scale * pool_share<T>(before, 1, h, j);
        V k = from[0] * share, g = infinity<T>();
        if (Ntk && stage.variances >= 0) {
          g = pooled_gap(k, row.load1(j), row.load2(j), apart);
          total_k += k, total_g += g;
        }
        if (Ntk) cells[j].part[One::kG] = g, cells[j].part[One::kT] = from[kKept - 1] * share;
        cells[j].part[One::kK] = k;
      }
    }
    if (Ntk && !v.offset && !h.offset) doubt(stage, differ, total_g - total_k * T(kLeastGap));
  }
};

}  // namespace
}  // namespace ntkbatch
