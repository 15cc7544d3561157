// Convolutional networks: which examples have their tables at hand, and which pairs share a vector.
#pragma once

#include "stages.h"

namespace ntkbatch {
namespace {

// Part of the result for one set of coefficients.
struct Region {
  Index set, row, end_row, column, end_column;
};

// Calls visit(s, first) for each stage and the first of those that it is joined to.
template <class Visit>
void each_stage(const Header& header, Visit visit) {
  const Stage* stages = stages_of(&header);
  for (int first = 0; first < header.stages; ++first) {
    if (stages[first].resumes) continue;
    int s = first;
    do visit(s, first);
    while ((s = stages[s].next));
  }
}

template <class T>
ThreadBuffers<T> carve_buffers(const Header& header, Arena& arena) {
  const Index parts = header.wants_ntk ? 3 : 1;
  const Stage& first = *stages_of(&header);
  ThreadBuffers<T> thread{arena.take<Pack<T>*>(header.buffers),
                          arena.take<Pack<T>>(first.in[1] * parts)};
  for (int b = 0; b < header.buffers; ++b) {
    Pack<T>* buffer = arena.take<Pack<T>>(parts * first.in[0] * first.in[1]);
    if (thread.buffers) thread.buffers[b] = buffer;
  }
  return thread;
}

// Puts `live` examples of x, from `first` on, at the start of a table.
template <class T, class Stored>
void begin_table(const Header& header, const Stored* x, Index first, Index live, Pack<T>* table) {
  const Index values = values_of(&header), length = features_of(&header);
  transpose(x + first * length, length, live, table + kInputPlace, 1);
  Pack<T> fault = T(0), peak = T(0);
  for (Index i = 0; i < values; ++i) {
    fault += table[kInputPlace + i] * T(0), peak = max(abs(table[kInputPlace + i]), peak);
  }
  table[kPeakPlace] = peak + fault, table[kNumberPlace] = numbers_from<T>(first);
}

// Computes in T, from and to arrays of Stored.
template <class T, class Stored = T>
class Images {
  using V = Pack<T>;
  static constexpr int kL = kLanes<T>;
  static constexpr bool kMayRedo = sizeof(T) < sizeof(double);
  static constexpr Index kBlockBytes = 1 << 17, kAllWorkersBytes = 1 << 25;

  // Consecutive examples of one side, with a table for each vector of them.
  struct Block {
    V* tables;
    Index first = -1, count = 0;
  };

  // What a vector of pairs holds while it runs.
  struct PairScratch {
    Carry<T>* carries;  // one for each stage
    bool* doubtful;
    V *table1, *table2;  // its lanes' tables, gathered
  };

 public:
  explicit Images(const Call& call)
      : call_(call),
        header_(*call.header),
        sides_(call),
        arena_(nullptr),
        table_(ceil_div(header_.table, kL) * kL) {
    const Stage* stages = stages_of(&header_);
    parts_ = header_.wants_ntk ? 3 : 1, kept_ = header_.wants_ntk ? 2 : 1;
    cells_ = Index{stages->in[0]} * stages->in[1], width_ = stages->in[1];
    for (int s = 0; s < header_.stages; ++s) tasks_ = most(tasks_, tasks_of(stages[s], kPairs));
    Arena carried(nullptr);
    carve_carries(carried);
    // With many offsets a pair costs far more than copying its tables, so any pairs can share a
    // vector. With one, a vector is one row against a vector of columns.
    gathers_ = tasks_ > 1;
    const bool selves = header_.job == kVariances;
    double pairs = double(sides_.n_rows) * sides_.n_columns / (header_.job == kTriangle ? 2 : 1);
    double vectors = gathers_ ? pairs / kL + 1 : pairs / kL + sides_.n_rows;
    Index pair_bytes = carried.bytes();
    if (gathers_ && !selves) pair_bytes += 2 * table_ * sizeof(V);
    Index thread_bytes = (header_.buffers * cells_ + width_) * parts_ * sizeof(V);

    // Large pairs, or few, are shared by all threads. That keeps one copy of their tensors, but
    // passes it from one core's cache to another's.
    Index work = header_.work, few = (work > 1 << 21 ? 8 : work > 1 << 14 ? 4 : 0) * header_.cores;
    Index most_bytes = most(kAllWorkersBytes / header_.cores - thread_bytes, 2 << 20);
    together_ = gathers_ && (pair_bytes > most_bytes || vectors < few);
    Index worker_bytes = thread_bytes + (together_ ? 0 : pair_bytes);
    Index most_tasks = together_ ? tasks_ : vectors < 1e6 ? Index(vectors) : 1000000;
    Index affordable = most(kAllWorkersBytes, pair_bytes / 2) / worker_bytes;
    workers_ =
        workers_for(header_, vectors * work * call.sets, least(most_tasks, most(2, affordable)));
    Index table_bytes = table_ * sizeof(V);
    groups_ =
        clamp(most(kBlockBytes / table_bytes, least(workers_ / 4, (8 << 20) / table_bytes)), 2, 64);

    carve();
  }

  Resources resources() const { return {arena_.bytes(), workers_}; }

  // Fills `region`, a block of columns at a time. Where the result is `doubtful`, calls
  // redo(region), which may use the scratch buffer.
  template <class Redo>
  void run(Team* team, const Region& region, Redo redo) {
    team_ = team, set_ = region.set;
    const Index side = groups_ * kL;
    for (Index column = region.column, ready = false; column < region.end_column; column += side) {
      if (!ready) start();
      Index count = least(side, region.end_column - column);
      fill(columns_, sides_.columns, column, count);
      Index end = header_.job == kTriangle ? least(column + count, region.end_row) : region.end_row;
      Region again{set_, end, 0, column, column + count};
      for (Index row = region.row; row < end && header_.job != kVariances; row += side) {
        bool diagonal = header_.job == kTriangle && row == column;
        Index rows = least(side, end - row);
        if (!diagonal && (rows_.first != row || rows_.count != rows))
          fill(rows_, sides_.rows, row, rows);
        const Block& block = diagonal ? columns_ : rows_;
        gathers_ ? run_gathered(block, diagonal) : run_rows(block, diagonal);
        for (int w = 0; w < (together_ ? 1 : workers_); ++w) {
          if (*scratches_[w].doubtful)
            again.row = least(again.row, row), again.end_row = row + rows;
          *scratches_[w].doubtful = false;
        }
      }
      if ((ready = !again.end_row || !kMayRedo)) continue;
      arena_.reset(nullptr);
      redo(again);
    }
  }

  Region whole(Index set) const { return {set, 0, sides_.n_rows, 0, sides_.n_columns}; }

 private:
  Carry<T>* carve_carries(Arena& arena) const {
    const Stage* stages = stages_of(&header_);
    Carry<T>* carries = arena.take<Carry<T>>(header_.stages);
    each_stage(header_, [&](int s, int first) {
      Carry<T> carry{};
      if (stages[s].sink == kPool) {
        const PooledRoom room(stages[s], band_height(header_, first));
        carry.sums = arena.take<V>(room.cells * kept_), carry.ring = room.ring;
      } else {
        carry.totals = arena.take<Total<T>>(kFirstTask + tasks_of(stages[first], kPairs));
      }
      if (carries) carries[s] = carry;
    });
    return carries;
  }

  void carve() {
    const bool selves = header_.job == kVariances;
    factors_ = arena_.take<Factors<T>>(header_.steps);
    faults_ = arena_.take<T>(header_.outputs);
    Index row_groups = selves ? 0 : least(groups_, ceil_div(sides_.n_rows, kL));
    rows_.tables = arena_.take<V>(row_groups * table_);
    row_values_ =
        arena_.take<T>(gathers_ || selves ? 0 : least(sides_.n_rows, groups_ * kL) * table_);
    columns_.tables = arena_.take<V>(least(groups_, ceil_div(sides_.n_columns, kL)) * table_);
    threads_ = arena_.take<ThreadBuffers<T>>(workers_);
    scratches_ = arena_.take<PairScratch>(workers_);
    for (int w = 0; w < workers_; ++w) {
      const ThreadBuffers<T> thread = carve_buffers<T>(header_, arena_);
      if (threads_) threads_[w] = thread;
      if (together_ && w) continue;
      PairScratch scratch;
      scratch.carries = carve_carries(arena_);
      scratch.table1 = arena_.take<V>(gathers_ && !selves ? table_ : 0);
      scratch.table2 = arena_.take<V>(gathers_ && !selves ? table_ : 0);
      scratch.doubtful = arena_.take<bool>(1);
      if (scratches_) scratches_[w] = scratch, *scratch.doubtful = false;
    }
  }

  // Takes over the scratch buffer.
  void start() {
    arena_.reset(call_.scratch);
    carve();
    const Stored* coefficients = static_cast<const Stored*>(call_.coefficients);
    prepare(&header_, coefficients + set_ * call_.set_size, factors_, faults_);
    rows_.first = -1;
  }

  // Runs task(i, team or null, worker), with the threads shared out by task or within each.
  template <class Task>
  void share(Index tasks, Task task) const {
    for_each(together_ ? nullptr : team_, 0, tasks,
             [&](Index i, int worker) { task(i, together_ ? team_ : nullptr, worker); });
  }

  template <bool Ntk, bool OneRow>
  const Carry<T>* run_stages(Tables<T, OneRow> table, V* record_in, Team* team, int worker) const {
    Pass pass = record_in && header_.job != kVariances ? kSelves : kPairs;
    const PairScratch& scratch = scratches_[worker];
    Stages<T, Ntk, OneRow> stages{header_,         factors_,         table,   pass, record_in,
                                  scratch.carries, scratch.doubtful, threads_};
    stages.run(team, worker);
    return scratch.carries;
  }

  // Takes each example through the network against itself, as far as its table needs.
  void fill(Block& block, const Stored* x, Index first, Index count) {
    block.first = first, block.count = count;
    share(ceil_div(count, kL), [&](Index group, Team* team, int worker) {
      V* table = block.tables + group * table_;
      Index start = first + group * kL, live = least(kL, count - group * kL);
      begin_table(header_, x, start, live, table);
      bool selves = header_.job == kVariances;
      const Carry<T>* carries =
          run_stages<false, false>({table->lanes(), table}, table, team, worker);
      const Total<T>& result = carries[header_.stages - 1].totals[kMean];
      for (Index lane = 0; selves && lane < live; ++lane) {
        sides_.nngp[set_ * sides_.matrix_size + start + lane] =
            result.k.v[0][lane] + table[kPeakPlace].v[0][lane] * T(0) + *faults_;
      }
      if (!gathers_ && !selves && &block == &rows_) spread(table, live, group);
    });
  }

  // Copies a vector of rows' tables into a table for each, which is 1 / lanes as much to read.
  void spread(const V* table, Index live, Index group) const {
    T* to = row_values_ + group * kL * table_;
    for (Index i = 0; i < table_; i += kL) untranspose(table + i, 1, live, to + i, table_);
  }

  // Pair `lane` of the result is rows[lane] against columns[lane], counted within the blocks.
  template <bool OneRow>
  void run_vector(Tables<T, OneRow> table, const Block& block, const Index* rows,
                  const Index* columns, Index live, Team* team, int worker) const {
    const Carry<T>* carries = sides_.ntk ? run_stages<true>(table, nullptr, team, worker)
                                         : run_stages<false>(table, nullptr, team, worker);
    V fault = table.load1(kPeakPlace) * T(0) + table.load2(kPeakPlace) * T(0);
    auto write = [&](const V& values, Stored* out) {
      for (Index lane = 0; lane < live; ++lane) {
        Index i = block.first + rows[lane], j = columns_.first + columns[lane];
        if (header_.job == kTriangle && j < i) continue;
        out[i * sides_.row_stride + j * sides_.column_stride] = values.v[0][lane];
        if (header_.job == kTriangle) out[j * sides_.row_stride + i] = values.v[0][lane];
      }
    };
    const Stage* stages = stages_of(&header_);
    for (int s = 0; s < header_.stages; ++s) {
      const int output = stages[s].output;
      if (s + 1 < header_.stages && stages[s + 1].output == output) continue;
      const Total<T>& result = carries[s].totals[kMean];
      Index at = (set_ * header_.outputs + output) * sides_.matrix_size;
      if (sides_.nngp) write(result.k + (fault + faults_[output]), sides_.nngp + at);
      if (sides_.ntk) write(result.t + (fault + faults_[output]), sides_.ntk + at);
    }
  }

  void run_rows(const Block& block, bool diagonal) {
    const Index groups = ceil_div(columns_.count, kL);
    if (diagonal) {
      for_each(team_, 0, groups, [&](Index group, int) {
        spread(block.tables + group * table_, least(kL, block.count - group * kL), group);
      });
      rows_.first = -1;
    }
    // Several rows to a task, where one alone would take little longer than claiming it.
    const Index batch = clamp(2048 / header_.work, 1, kL);
    const Index batches = ceil_div(block.count, batch);
    for_each(team_, 0, groups * batches, [&](Index task, int worker) {
      Index group = task / batches, live = least(kL, columns_.count - group * kL);
      Index row = task % batches * batch, end = least(row + batch, block.count);
      for (; row < (diagonal ? least(end, group * kL + live) : end); ++row) {
        Index rows[kL], columns[kL];
        for (int lane = 0; lane < kL; ++lane) rows[lane] = row, columns[lane] = group * kL + lane;
        run_vector<true>({row_values_ + row * table_, columns_.tables + group * table_}, block,
                         rows, columns, live, nullptr, worker);
      }
    });
  }

  void run_gathered(const Block& block, bool diagonal) const {
    const Index width = columns_.count;
    const Index pairs = diagonal ? width * (width + 1) / 2 : block.count * width;
    share(ceil_div(pairs, kL), [&](Index task, Team* team, int worker) {
      Index live = least(kL, pairs - task * kL), rows[kL], columns[kL];
      Index row = diagonal ? 0 : task * kL / width, column = task * kL - row * width;
      for (int lane = 0; lane < kL; ++lane, column += lane < live) {
        while (column >= width) ++row, column -= width - (diagonal ? row : 0);
        rows[lane] = row, columns[lane] = column;
      }
      const PairScratch& scratch = scratches_[worker];
      const V* table2 = columns_.tables + columns[0] / kL * table_;
      bool one_row = rows[0] == rows[kL - 1];
      if (!one_row || columns[0] % kL) table2 = gather(columns_, columns, scratch.table2);
      if (one_row) {
        const T* from = block.tables[row / kL * table_].lanes() + row % kL;
        T* to = scratch.table1->lanes();
        for (Index i = 0; i < table_; ++i) to[i] = from[i * kL];
        run_vector<true>({to, table2}, block, rows, columns, live, team, worker);
      } else {
        run_vector<false>({gather(block, rows, scratch.table1)->lanes(), table2}, block, rows,
                          columns, live, team, worker);
      }
    });
  }

  const V* gather(const Block& block, const Index* examples, V* to) const {
    LanePlaces<T>(examples, table_).gather(block.tables, to);
    return to;
  }

  const Call& call_;
  const Header& header_;
  Sides<Stored> sides_;
  Arena arena_;
  Index table_, groups_, parts_, kept_, cells_, width_, tasks_ = 1;
  bool gathers_, together_;
  int workers_;
  Team* team_ = nullptr;
  Index set_ = 0;
  T* faults_;
  Factors<T>* factors_;
  Block rows_, columns_;
  T* row_values_;
  ThreadBuffers<T>* threads_;
  PairScratch* scratches_;
};

}  // namespace
}  // namespace ntkbatch
