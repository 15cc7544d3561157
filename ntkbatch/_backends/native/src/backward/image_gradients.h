// The gradients of a convolutional network, a block of pairs at a time.
//
// The pairs leave cotangents for each example's table. Each example then goes back through the
// network against itself, which moves those of its variances to its input.
#pragma once

#include "../images.h"
#include "coefficients.h"
#include "reverse_stages.h"

namespace ntkbatch {
namespace {

// Computes in T, from and to arrays of Stored.
template <class T, class Stored = T>
class ImageGradients {
  using V = Pack<T>;
  static constexpr int kL = kLanes<T>;
  static constexpr Index kBlockBytes = 1 << 19, kAllWorkersBytes = 1 << 26;

  // Consecutive examples of one side, with a table for each vector of them.
  struct Block {
    V* tables;
    Index first, count;
  };

  // Pair `lane` is the example examples[0][lane] of the rows with examples[1][lane] of the columns.
  struct Pairs {
    Index examples[2][kL];
    int live;
  };

  // Threads that work on one vector of pairs: all of them, or each by itself. Work is dealt out to
  // crews in a fixed order, so that sums don't depend on the threads.
  struct Crew {
    Carry<T>* carries;
    V** sinks;
    V* tables[2];      // of its lanes
    V* cotangents[2];  // of the blocks' tables
    Index held[2][kL];
    bool doubtful;
    StepCotangents<double>* totals;
  };

 public:
  ImageGradients(const Call& call, const Gradients& gradients)
      : call_(call),
        header_(*call.header),
        sides_(call),
        to_(header_, sides_, gradients),
        coefficients_(call, gradients),
        arena_(nullptr),
        table_(header_.table),
        whole_table_(table_ * (has_listed(header_) ? 2 : 1)) {
    Index offsets = 1;
    for (int s = 0; s < header_.stages; ++s) offsets = most(offsets, tasks_of(stages()[s], kPairs));
    packs_ = offsets > 1;
    groups_ = clamp(kBlockBytes / (whole_table_ * sizeof(V)), 2, 16);
    const double pairs =
        double(sides_.n_rows) * sides_.n_columns / (header_.job == kTriangle ? 2 : 1);
    const double vectors = pairs / kL + (packs_ ? 1 : sides_.n_rows);
    Arena crew(nullptr), thread(nullptr);
    carve_crew(crew), carve_thread(thread, 0);
    const Index work = header_.work;
    together_ =
        packs_ && (crew.bytes() > 4 << 20 || (work > 1 << 14 && vectors < 8 * header_.cores));
    const Index affordable = kAllWorkersBytes / (thread.bytes() + (together_ ? 0 : crew.bytes()));
    const Index tasks = together_ ? offsets : vectors < 1e6 ? Index(vectors) : 1000000;
    workers_ = workers_for(header_, 4 * vectors * work, least(tasks, most(2, affordable)));
    crew_count_ = together_ ? 1 : workers_;
    carve();
  }

  Resources resources() const { return {arena_.bytes(), workers_}; }
  Region whole() const { return {0, 0, sides_.n_rows, 0, sides_.n_columns}; }

  // Adds the share of `region`. Where float32 may have lost an angle it calls redo(block) instead,
  // which may use the scratch buffer.
  template <class Redo>
  void run(Team* team, const Region& region, Redo redo) {
    team_ = team;
    const Index side = groups_ * kL;
    start();
    for (Index column = region.column; column < region.end_column; column += side) {
      const Index end_column = least(column + side, region.end_column);
      const Index first = header_.job == kVariances ? column : region.row;
      const Index end = header_.job == kRectangle  ? region.end_row
                        : header_.job == kTriangle ? least(end_column, region.end_row)
                                                   : end_column;
      for (Index row = first; row < end; row += side) {
        const Region block{0, row, least(row + side, end), column, end_column};
        if (run_block(block)) continue;
        arena_.reset(nullptr);
        redo(block);
        start();
      }
    }
  }

 private:
  const Stage* stages() const { return stages_of(&header_); }

  Crew carve_crew(Arena& arena) const {
    Crew crew{};
    crew.carries = arena.take<Carry<T>>(header_.stages),
    crew.sinks = arena.take<V*>(header_.stages);
    const Index parts = header_.wants_ntk ? 2 : 1;
    each_stage(header_, [&](int s, int first) {
      Carry<T> carry{};
      Index cells = 1;
      if (stages()[s].sink == kPool) {
        cells = pooled_cells(stages()[s + 1]);
        carry.sums = arena.take<V>(cells * parts);
      } else {
        carry.totals = arena.take<Total<T>>(kFirstTask + tasks_of(stages()[first], kPairs));
      }
      V* sink = arena.take<V>(cells * parts);
      if (crew.carries) crew.carries[s] = carry, crew.sinks[s] = sink;
    });
    for (int side = 0; side < 2; ++side) {
      crew.tables[side] = arena.take<V>(whole_table_);
      crew.cotangents[side] = arena.take<V>(groups_of(side) * table_);
    }
    crew.totals = arena.take<StepCotangents<double>>(header_.steps);
    return crew;
  }

  void carve_thread(Arena& arena, int worker) const {
    const Index cells = Index{stages()->in[0]} * stages()->in[1], parts = header_.wants_ntk ? 3 : 1;
    const ThreadBuffers<T> thread = carve_buffers<T>(header_, arena);
    Index taped = 0;
    for (int s = 0; s < header_.steps; ++s) {
      const Step& step = steps_of(&header_)[s];
      if (step.addend < 0) taped += Index{step.slide[0].out} * step.slide[1].out;
    }
    Tape<T> tape{arena.take<V>(taped * parts),
                 arena.take<V*>(header_.buffers + 2),
                 {arena.take<V>(table_), arena.take<V>(table_)},
                 arena.take<StepCotangents<V>>(header_.steps)};
    for (int b = 0; b < header_.buffers + 2; ++b) {
      V* image = arena.take<V>(cells * least(parts, 2));
      if (tape.images) tape.images[b] = image;
    }
    if (tape.images) threads_[worker] = thread, tapes_[worker] = tape;
  }

  Index groups_of(int side) const {
    return least(groups_, ceil_div(side ? sides_.n_columns : sides_.n_rows, kL));
  }

  void carve() {
    factors_ = arena_.take<Factors<T>>(header_.steps), faults_ = arena_.take<T>(header_.outputs);
    own_factors_ = arena_.take<Factors<T>>(header_.steps);
    coefficients_.carve(arena_);
    for (int side = 0; side < 2; ++side) {
      blocks_[side] = {arena_.take<V>(groups_of(side) * whole_table_), -1, 0};
    }
    threads_ = arena_.take<ThreadBuffers<T>>(workers_), tapes_ = arena_.take<Tape<T>>(workers_);
    crews_ = arena_.take<Crew>(crew_count_);
    for (int w = 0; w < workers_; ++w) carve_thread(arena_, w);
    for (int c = 0; c < crew_count_; ++c) {
      const Crew crew = carve_crew(arena_);
      if (crews_) crews_[c] = crew;
    }
  }

  // Takes over the scratch buffer.
  void start() {
    arena_.reset(call_.scratch);
    carve();
    prepare(&header_, static_cast<const Stored*>(call_.coefficients), factors_, faults_);
    coefficients_.differentiate(factors_);
    for (int s = 0; s < header_.steps; ++s) {
      own_factors_[s] = factors_[s], own_factors_[s].scaling.one_set = 1;
    }
    for (int w = 0; w < workers_; ++w) {
      clear(tapes_[w].tables.first, table_), clear(tapes_[w].tables.second, table_);
      for (int s = 0; s < header_.steps; ++s) tapes_[w].steps[s].clear();
    }
  }

  static void clear(V* values, Index count) {
    for (Index i = 0; i < count; ++i) values[i] = T(0);
  }

  // Runs task(crew) for each.
  template <class Task>
  void each_crew(Task task) const {
    for_each(together_ ? nullptr : team_, 0, crew_count_, [&](Index c, int) { task(int(c)); });
  }

  template <bool Ntk>
  Stages<T, Ntk, false> forward(int c, const V* first, const V* second, Pass pass,
                                V* record) const {
    const bool own = pass == kSelves || header_.job == kVariances;
    return {header_,
            own ? own_factors_ : factors_,
            {first->lanes(), second},
            pass,
            record,
            crews_[c].carries,
            &crews_[c].doubtful,
            threads_};
  }

  template <bool Ntk>
  void pull(int c, const V* first, const V* second, Pass pass) const {
    const int count = together_ ? workers_ : 1;
    const ReverseStages<T, Ntk> stages{forward<Ntk>(c, first, second, pass, nullptr),
                                       crews_[c].sinks,
                                       coefficients_.sensitivities(),
                                       table_,
                                       to_.of[0] || to_.of[1],
                                       tapes_};
    stages.run(together_ ? team_ : nullptr, c, count);
    for (int w = c; w < c + count; ++w)
      move_to_totals(header_.steps, tapes_[w].steps, crews_[c].totals);
  }

  // False if it is doubtful, and nothing has been added.
  bool run_block(const Region& region) {
    diagonal_ = header_.job != kRectangle && region.row == region.column;
    fill(1, region.column, region.end_column);
    if (!diagonal_) fill(0, region.row, region.end_row);
    Index vectors = 0;
    each_vector([&](const Pairs&) { ++vectors; });
    each_crew([&](int c) {
      Crew& crew = crews_[c];
      for (int side = 0; side < 2; ++side) {
        clear(crew.cotangents[side], groups_of(side) * table_), crew.held[side][0] = -1;
      }
      for (int s = 0; s < header_.steps; ++s) crew.totals[s].clear();
      crew.doubtful = false;
      Index number = 0;
      each_vector([&](const Pairs& pairs) {
        if (number++ * crew_count_ / vectors == c) run_vector(c, pairs);
      });
      release(c, 0), release(c, 1);
    });
    for (int c = 0; sizeof(T) < sizeof(double) && c < crew_count_; ++c) {
      if (crews_[c].doubtful) return false;
    }
    each_crew([&](int c) {
      for (Index side = diagonal_, number = 0; side < 2; ++side) {
        for (Index group = 0; group * kL < blocks_[side].count; ++group) {
          if (number++ % crew_count_ == c) close_group(c, side, group);
        }
      }
    });
    for (int c = 0; c < crew_count_; ++c) coefficients_.add(factors_, crews_[c].totals);
    return true;
  }

  void fill(int side, Index first, Index end) {
    Block& block = blocks_[side];
    if (block.first == first && block.count == end - first) return;
    block.first = first, block.count = end - first;
    each_crew([&](int c) {
      for (Index group = c; group * kL < block.count; group += crew_count_) {
        V* table = block.tables + group * whole_table_;
        begin_table(header_, side ? sides_.columns : sides_.rows, first + group * kL,
                    least(kL, block.count - group * kL), table);
        forward<false>(c, table, table, kSelves, table).run(together_ ? team_ : nullptr, c);
        for (int s = 0; s < header_.steps; ++s) {
          const Step& step = steps_of(&header_)[s];
          const Index pixels = Index{step.slide[0].out} * step.slide[1].out;
          for (Index i = step.table; factors_[s].rule >= kListedRule && i < step.table + pixels;
               ++i) {
            record_slopes(factors_[s], table + i, table + table_ + i, pixels);
          }
        }
      }
    });
  }

  // The block whose examples a side of the pairs takes.
  int block_of(int side) const { return side || diagonal_; }

  // With many offsets any pairs share a vector. With one, moving their tables would take as long
  // as their steps, so a vector is one row against a vector of columns.
  template <class Visit>
  void each_vector(Visit visit) const {
    const Index width = blocks_[1].count;
    const bool own = header_.job == kVariances, packs = packs_ || own;
    Pairs pairs{};
    auto flush = [&] {
      for (int lane = pairs.live; lane < kL; ++lane) {
        pairs.examples[0][lane] = pairs.examples[0][lane - 1];
        pairs.examples[1][lane] = pairs.examples[1][lane - 1] + !packs;
      }
      visit(pairs);
      pairs.live = 0;
    };
    for (Index row = 0; row < blocks_[block_of(0)].count; ++row) {
      const Index first = !diagonal_ ? 0 : packs ? row : row / kL * kL;
      for (Index column = first; column < (own ? row + 1 : width); ++column) {
        pairs.examples[0][pairs.live] = row, pairs.examples[1][pairs.live] = column;
        if (++pairs.live == kL) flush();
      }
      if (pairs.live && !packs) flush();
    }
    if (pairs.live) flush();
  }

  void run_vector(int c, const Pairs& pairs) const {
    const Crew& crew = crews_[c];
    for (int side = 0; side < 2; ++side) hold(c, side, pairs.examples[side]);
    const V fault = crew.tables[0][kPeakPlace] * T(0) + crew.tables[1][kPeakPlace] * T(0);
    for (int s = 0; s < header_.stages; ++s) {
      const int output = stages()[s].output;
      if (s + 1 < header_.stages && stages()[s + 1].output == output) continue;
      for (int part = 0; part <= header_.wants_ntk; ++part) {
        V seed = T(0);
        for (int lane = 0; lane < pairs.live; ++lane) {
          seed.lanes()[lane] =
              seed_of<Stored>(header_, sides_, part ? sides_.ntk : sides_.nngp, output,
                              blocks_[block_of(0)].first + pairs.examples[0][lane],
                              blocks_[1].first + pairs.examples[1][lane]);
        }
        crew.sinks[s][part] = seed + (fault + faults_[output]);
      }
    }
    header_.wants_ntk ? pull<true>(c, crew.tables[0], crew.tables[1], kPairs)
                      : pull<false>(c, crew.tables[0], crew.tables[1], kPairs);
  }

  // Puts these examples' tables in the crew's lanes, where they stay until others take their place.
  void hold(int c, int side, const Index* examples) const {
    Crew& crew = crews_[c];
    if (!__builtin_memcmp(crew.held[side], examples, sizeof crew.held[side])) return;
    release(c, side);
    __builtin_memcpy(crew.held[side], examples, sizeof crew.held[side]);
    LanePlaces<T>(examples, whole_table_).gather(blocks_[block_of(side)].tables, crew.tables[side]);
  }

  void release(int c, int side) const {
    const Crew& crew = crews_[c];
    if (crew.held[side][0] < 0) return;
    V* lanes = side ? tapes_[c].tables.second : tapes_[c].tables.first;
    LanePlaces<T>(crew.held[side], table_).add_back(lanes, crew.cotangents[block_of(side)]);
    clear(lanes, table_);
  }

  // Takes a vector of examples back against themselves, and adds to their gradients.
  void close_group(int c, int side, Index group) const {
    const Block& block = blocks_[side];
    V* cotangents = tapes_[c].tables.first;
    for (int other = 0; other < crew_count_; ++other) {
      const V* from = crews_[other].cotangents[side] + group * table_;
      for (Index i = 0; i < table_; ++i) cotangents[i] += from[i];
    }
    const V* table = block.tables + group * whole_table_;
    pull<false>(c, table, table, kSelves);
    const Index length = features_of(&header_);
    for (Index lane = 0; to_.of[side] && lane < least(kL, block.count - group * kL); ++lane) {
      Stored* gradient = to_.of[side] + (block.first + group * kL + lane) * length;
      for (Index i = 0; i < length; ++i) gradient[i] += cotangents[kInputPlace + i].lanes()[lane];
    }
    clear(cotangents, table_);
  }

  const Call& call_;
  const Header& header_;
  Sides<Stored> sides_;
  SideGradients<Stored> to_;
  Coefficients<T, Stored> coefficients_;
  Arena arena_;
  Index table_, whole_table_, groups_;  // the second with the derivatives of its columns
  bool packs_, together_, diagonal_ = false;
  int workers_, crew_count_;
  Team* team_ = nullptr;
  Factors<T>*factors_, *own_factors_;  // the second for an example against itself
  T* faults_;
  Block blocks_[2];
  ThreadBuffers<T>* threads_;
  Tape<T>* tapes_;
  Crew* crews_;
};

}  // namespace
}  // namespace ntkbatch
