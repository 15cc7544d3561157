// One vector of pairs back through a convolutional network: stage by stage, and offset by offset.
//
// A forward pass leaves the input of every stage. Each offset of a stage is then computed again
// onto a tape, which fits the cache, and taken back.
#pragma once

#include "../stages.h"
#include "reverse_steps.h"

namespace ntkbatch {
namespace {

// What one thread needs for the way back, beside its `ThreadBuffers`.
template <class T>
struct Tape {
  Pack<T>* sums;     // of every step's window, one image after another
  Pack<T>** images;  // a cotangent for each buffer, and two spare ones
  TableCotangents<T> tables;
  StepCotangents<Pack<T>>* steps;
};

template <class T, bool Ntk>
class ReverseStages {
  using V = Pack<T>;
  using One = Cell<T, Ntk>;
  using Back = Cotangent<T, Ntk>;
  using Steps = ReverseSteps<T, Ntk>;

 public:
  Stages<T, Ntk, false> forward;  // whose carries hold all of their pooled sums
  V* const* sinks;                // for each stage, the cotangents of its carry
  const Sensitivities* sensitivities;
  Index slopes;  // how far the derivatives of a table lie behind it
  bool wants_inputs;
  const Tape<T>* tapes;

  // Given the sinks of the outputs, adds to the tables and steps of the tape `first_tape`. Offsets
  // are dealt out in a fixed order to `count` tapes from there on. An example against itself has
  // one table for both sides, which already holds what its pairs left.
  void run(Team* team, int first_tape, int count) const {
    const V differ = Ntk ? forward.difference() : V(1);
    if (Ntk && has_relu(header(), 0) && forward.nearly_scaled()) *forward.doubtful = true;
    if (ends_linearly()) return run_linear_end(team, first_tape, count, differ);
    if (needs_forward_pass()) forward.run(team, first_tape);
    for (int s = header().stages - 1; s >= 0; --s) {
      if (stages()[s].resumes || stages()[s].reach[forward.pass][0] < 0) continue;
      run_joined(s, team, first_tape, count, differ, nullptr);
    }
  }

 private:
  const Header& header() const { return forward.header; }
  const Stage* stages() const { return stages_of(&header()); }

  // With `totals`, each share also adds up its part of the stage's mean.
  void run_joined(int s, Team* team, int first_tape, int count, const V& differ,
                  Total<T>* totals) const {
    const bool selves = forward.pass == kSelves;
    const OffsetRange down(stages()[s], forward.pass, 0), across(stages()[s], forward.pass, 1);
    const Index offsets = down.count * across.count, zero[2] = {0, 0};
    const int shares = least(count, offsets);
    for_each(team, 0, shares, [&](Index share, int) {
      for (Index i = share; i < offsets; i += shares) {
        const Index offset[2] = {down.first + i / across.count, across.first + i % across.count};
        if (!offset[0] && !offset[1]) continue;
        run_offset(s, offset, differ, first_tape + share, false, totals ? totals + share : nullptr);
      }
    });
    if (selves || !s) join_tables(first_tape, selves ? shares : count);
    run_offset(s, zero, differ, first_tape, selves, totals);  // The others read its variances.
  }

  // Whether only affine steps follow the first stage's mean.
  bool ends_linearly() const {
    return forward.pass == kPairs && header().stages == 2 && stages()->sink != kPool &&
           !stages()[1].resumes && stages()[1].variances < 0;
  }

  // Then the mean's cotangent doesn't depend on its value, and no forward pass need come first.
  // Only those steps' own coefficients wait for it.
  void run_linear_end(Team* team, int first_tape, int count, const V& differ) const {
    Total<T>* totals = forward.carries->totals;
    const Index shares = least(count, tasks_of(*stages(), kPairs));
    for (Index i = 0; i < kFirstTask + shares; ++i) totals[i] = {};
    run_joined(1, nullptr, first_tape, 1, differ, nullptr);
    for (int s = stages()[1].first_step; s < header().steps; ++s)
      tapes[first_tape].steps[s].clear();
    run_joined(0, team, first_tape, shares, differ, totals + kFirstTask);
    for (Index i = 0; i < shares; ++i) totals[kMean] += totals[kFirstTask + i];
    run_joined(1, nullptr, first_tape, 1, differ, nullptr);
  }

  bool needs_forward_pass() const {
    for (int s = 1; s < header().stages; ++s) {
      if (!stages()[s].resumes && stages()[s].reach[forward.pass][0] >= 0) return true;
    }
    return false;
  }

  TableCotangents<T> tables_of(int tape) const {
    const TableCotangents<T>& tables = tapes[tape].tables;
    return {tables.first, forward.pass == kSelves ? tables.first : tables.second};
  }

  void join_tables(int first, int count) const {
    for (int tape = first + 1; tape < first + count; ++tape) {
      const TableCotangents<T>&to = tapes[first].tables, &from = tapes[tape].tables;
      for (Index i = 0; i < header().table; ++i) {
        to.first[i] += from.first[i], to.second[i] += from.second[i];
        from.first[i] = from.second[i] = T(0);
      }
    }
  }

  // One offset's way through joined stages and back.
  struct Journey {
    const Index* offset;
    int tape;
    bool closes;
    Total<T>* total;   // of the mean that ends its one stage, if that is wanted
    One* top;          // the end of the tape
    BufferFlags live;  // the buffers that have a cotangent
  };

  void run_offset(int first, const Index* offset, const V& differ, int tape, bool closes,
                  Total<T>* total) const {
    One* image = reinterpret_cast<One*>(forward.threads[tape].buffers[0]);
    forward.load(first, offset, differ, image, nullptr);
    Journey journey{offset, tape, closes, total, reinterpret_cast<One*>(tapes[tape].sums), {0}};
    there_and_back(first, journey);
    const Stage& stage = stages()[first];
    const Extent y(stage.in[0], offset[0] * stage.spacing[0], stage.cyclic[0]);
    const Extent x(stage.in[1], offset[1] * stage.spacing[1], stage.cyclic[1]);
    const Back* back = take(0, y.length * x.length, journey);
    if (first && (&stage)[-1].sink != kPool) {
      *reinterpret_cast<Back*>(sinks[first - 1]) = *back * T(mean_scale((&stage)[-1]));
      return;
    }
    for (const Span& v : y) {
      for (const Span& h : x) {
        const Back* cells = back + v.start * x.length + h.start;
        if (first) unload_pooled(first, v, h, cells, x.length);
        if (!first && wants_inputs) unload_input(v, h, cells, x.length, tables_of(tape));
      }
    }
  }

  void there_and_back(int s, Journey& journey) const {
    const Stage& stage = stages()[s];
    if (!reaches(stage.reach[forward.pass], journey.offset)) return;
    const bool ends = reaches(stage.own_reach[forward.pass], journey.offset);
    const int end = ends ? stage.end_step : stage.tail_step;
    const bool is_used = stage.next || journey.total;
    for (int i = stage.first_step; i < end; ++i) advance(stage, i, is_used || i + 1 < end, journey);
    if (stage.next) there_and_back(stage.next, journey);
    if (ends && (forward.is_read(s) || forward.pass == kPairs)) pull_sink(s, journey);
    for (int i = end - 1; i >= stage.first_step; --i) retreat(stage, i, journey);
  }

  Steps step_of(const Stage& stage, int i, const Journey& journey) const {
    return {stage, steps_of(&header())[i], forward.factors[i], journey.offset, forward.table};
  }

  // Unless its output `is_used`, only the tape is written.
  void advance(const Stage& stage, int i, bool is_used, Journey& journey) const {
    const Steps steps = step_of(stage, i, journey);
    const ThreadBuffers<T>& thread = forward.threads[journey.tape];
    auto buffer = [&](int number) { return reinterpret_cast<One*>(thread.buffers[number]); };
    const One* in = buffer(steps.step.source);
    One* out = buffer(steps.step.target);
    const Index cells = steps.output_cells();
    if (steps.step.addend >= 0) {
      for (Index j = 0; is_used && j < cells; ++j) out[j] = in[j] + buffer(steps.step.addend)[j];
    } else {
      steps.record(in, journey.top, is_used ? out : nullptr, reinterpret_cast<One*>(thread.line));
      journey.top += cells;
    }
  }

  void retreat(const Stage& stage, int i, Journey& journey) const {
    const Steps steps = step_of(stage, i, journey);
    const Step& step = steps.step;
    const Index cells = steps.output_cells();
    Back* back = take(step.target, cells, journey);
    if (step.addend >= 0) {
      Back* copy = spare(1, journey);
      for (Index j = 0; j < cells; ++j) copy[j] = back[j];
      give(1, step.addend, cells, journey);
    } else {
      journey.top -= cells;
      steps.pull_pointwise(journey.top, back, tables_of(journey.tape), slopes, journey.closes,
                           sensitivities ? sensitivities + i * kMostParameters : nullptr,
                           tapes[journey.tape].steps[i]);
    }
    if (!steps.has_window()) return give(0, step.source, cells, journey);
    Back* line = reinterpret_cast<Back*>(forward.threads[journey.tape].line);
    steps.pull_window(back, spare(1, journey), line);
    give(1, step.source, steps.input_cells(), journey);
  }

  Back* spare(int number, const Journey& journey) const {
    return reinterpret_cast<Back*>(tapes[journey.tape].images[header().buffers + number]);
  }
  void exchange(int buffer, int number, const Journey& journey) const {
    V **images = tapes[journey.tape].images, *held = images[buffer];
    images[buffer] = images[header().buffers + number], images[header().buffers + number] = held;
  }

  // Moves a buffer's cotangent to the spare image 0.
  Back* take(int buffer, Index cells, Journey& journey) const {
    exchange(buffer, 0, journey);
    Back* image = spare(0, journey);
    for (Index i = 0; !journey.live.of(buffer) && i < cells; ++i) image[i] = Back::zero();
    journey.live.set(buffer, false);
    return image;
  }

  // Adds a spare image to a buffer's cotangent.
  void give(int number, int buffer, Index cells, Journey& journey) const {
    if (journey.live.of(buffer)) {
      Back *to = reinterpret_cast<Back*>(tapes[journey.tape].images[buffer]),
           *from = spare(number, journey);
      for (Index i = 0; i < cells; ++i) to[i] += from[i];
    } else {
      exchange(buffer, number, journey);
    }
    journey.live.set(buffer, true);
  }

  void pull_sink(int s, Journey& journey) const {
    const Stage& stage = stages()[s];
    const Extent y(stage.pool[0].in, journey.offset[0], stage.cyclic[0]);
    const Extent x(stage.pool[1].in, journey.offset[1], stage.cyclic[1]);
    if (journey.total) {
      const V* result = forward.threads[journey.tape].buffers[stage.result];
      Sinks<T, Ntk>::add_up(reinterpret_cast<const One*>(result), y.length * x.length,
                            *journey.total);
    }
    const Back* sink = reinterpret_cast<const Back*>(sinks[s]);
    const Back start = stage.sink == kPool ? Back::zero() : *sink;
    Back* image = spare(0, journey);
    for (Index i = 0; i < y.length * x.length; ++i) image[i] = start;
    for (const Span& v : y) {
      for (const Span& h : x) {
        if (stage.sink == kPool)
          unpool(stage, v, h, sink, image + v.start * x.length + h.start, x.length);
      }
    }
    give(0, stage.result, y.length * x.length, journey);
  }

  void unpool(const Stage& stage, const Span& v, const Span& h, const Back* sink, Back* image,
              Index stride) const {
    each_overlap(stage, forward.pass, v, h, 0, [&](Overlap down, Overlap across, Index at) {
      if (down.small_and_inside() && across.small_and_inside()) {
        return unpool_small(down, across, sink + at, image, stride);
      }
      for (Index i = 0; i < down.length; ++i, at += across.length) {
        for (Index row = down.first(i); row < down.end(i); ++row) {
          Back* cells = image + row * stride;
          for (Index j = 0; j < across.length; ++j) {
            for (Index c = across.first(j), end = across.end(j); c < end; ++c)
              cells[c] += sink[at + j];
          }
        }
      }
    });
  }

  static void unpool_small(Overlap down, Overlap across, const Back* sink, Back* image,
                           Index stride) {
    for (Index i = 0; i < down.length; ++i, sink += across.length) {
      for (Index row = 0; row < down.size; ++row) {
        Back* cells = image + (i * down.stride + down.shift + row) * stride + across.shift;
        for (Index j = 0; j < across.length; ++j, cells += across.stride) {
          cells[0] += sink[j];
          if (across.size == 2) cells[1] += sink[j];
        }
      }
    }
  }

  void unload_pooled(int s, const Span& v, const Span& h, const Back* cells, Index stride) const {
    const Stage& stage = stages()[s];
    const OffsetLayout down(stage, forward.pass, 0), across(stage, forward.pass, 1);
    Back* to = reinterpret_cast<Back*>(sinks[s - 1]) +
               place(down, across, v.offset / down.spacing, h.offset / across.spacing);
    for (Index i = 0; i < v.length; ++i, cells += stride) {
      const T row_share = pool_share<T>((&stage)[-1], 0, v, i);
      for (Index j = 0; j < h.length; ++j) {
        *to++ = cells[j] * (row_share * pool_share<T>((&stage)[-1], 1, h, j));
      }
    }
  }

  void unload_input(const Span& v, const Span& h, const Back* cells, Index stride,
                    const TableCotangents<T>& to) const {
    const Index channels = header().channels, width = stages()->in[1], length = h.length;
    const T scale = 1.0 / channels;
    const V *x1 = reinterpret_cast<const V*>(forward.table.first), *x2 = forward.table.second;
    V *const to1 = to.first, *const to2 = to.second;
    for (Index i = 0; i < v.length; ++i, cells += stride) {
      Index place1 = kInputPlace + ((v.position1() + i) * width + h.position1()) * channels;
      Index place2 = kInputPlace + ((v.position2() + i) * width + h.position2()) * channels;
      for (Index j = 0; j < length; ++j) {
        const V k = cells[j].k() * scale;
        for (Index c = 0; c < channels; ++c, ++place1, ++place2) {
          to1[place1] = fma(k, x2[place2], to1[place1]);
          to2[place2] = fma(k, x1[place1], to2[place2]);
        }
      }
    }
  }
};

}  // namespace
}  // namespace ntkbatch
