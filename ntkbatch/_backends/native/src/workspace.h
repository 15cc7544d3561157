// Dividing a call's work among threads, and its scratch buffer among arrays.
#pragma once

#include "simd.h"

#if defined(NTKBATCH_SANITIZE)
#include <sanitizer/asan_interface.h>
#endif

namespace ntkbatch {
namespace {

// Hands out aligned arrays from the scratch buffer. With no buffer it only adds up their sizes.
class Arena {
 public:
  explicit Arena(void* buffer) { reset(buffer); }
  ~Arena() { reset(nullptr); }

  void reset(void* buffer) {
#if defined(NTKBATCH_SANITIZE)
    if (base_) ASAN_UNPOISON_MEMORY_REGION(base_, used_);
#endif
    base_ = reinterpret_cast<char*>(aligned(reinterpret_cast<Index>(buffer))), used_ = 0;
  }

  template <class Item>
  Item* take(Index count) {
    Item* items = base_ ? reinterpret_cast<Item*>(base_ + used_) : nullptr;
    used_ += aligned(count * sizeof(Item));
#if defined(NTKBATCH_SANITIZE)
    // The sanitizer sees one allocation, so it has to be told where each array ends.
    if (base_) ASAN_POISON_MEMORY_REGION(base_ + used_, 1024);
    used_ += 1024;
#endif
    return items;
  }

  Index bytes() const { return used_ + 64; }

 private:
  static Index aligned(Index bytes) { return (bytes + 63) & ~Index{63}; }

  char* base_ = nullptr;
  Index used_ = 0;
};

// Runs task(i, worker) for i < tasks: on the team, or with no team here, as `worker`.
template <class Task>
void for_each(Team* team, int worker, Index tasks, Task task) {
  if (!team) {
    for (Index i = 0; i < tasks; ++i) task(i, worker);
    return;
  }
  auto thunk = [](void* data, Index i, int helper) { (*static_cast<Task*>(data))(i, helper); };
  team->run(team, tasks, thunk, &task);
}

// Runs task(i, worker) for i < tasks. Of two that are less than `rounds` apart, the one with the
// smaller i % rounds ends before the other starts. The tasks in the middle are the longest.
template <class Task>
void for_each_in_rounds(Team* team, int worker, Index tasks, Index rounds, Task task) {
  // One thread keeps each round just behind the one before, whose data are then still in cache.
  for (Index front = 0; !team && front < ceil_div(tasks, rounds) + rounds - 1; ++front) {
    for (Index round = 0; round < least(rounds, front + 1); ++round) {
      if (Index i = (front - round) * rounds + round; i < tasks) task(i, worker);
    }
  }
  for (Index round = 0; team && round < rounds; ++round) {
    const Index count = ceil_div(tasks - round, rounds);
    for_each(team, worker, count, [&](Index i, int w) {  // The longest first, to end together.
      task(round + ((count - 1) / 2 + (i % 2 ? (i + 1) / 2 : -i / 2)) * rounds, w);
    });
  }
}

// No more workers than the work pays for: waking one costs about as much as 2,000 vector steps.
inline int workers_for(const Header& header, double vector_steps, Index tasks) {
  double worthwhile = vector_steps / 8192;
  return clamp(worthwhile < tasks ? Index(worthwhile) : tasks, 1, header.cores);
}

// Puts `live` examples of `length` values into the lanes of vectors that lie `stride` apart.
// The other lanes get zeros.
template <class T, class Stored>
void transpose(const Stored* x, Index length, Index live, Pack<T>* to, Index stride) {
  constexpr int kL = kLanes<T>;
  Index k = 0;
  if constexpr (sizeof(T) == sizeof(Stored)) {
    for (; k + kL <= length; k += kL) {
      Pack<T> square[kL];
      NTKBATCH_UNROLL for (int i = 0; i < kL; ++i) {
        square[i] = i < live ? Pack<T>::load_unaligned(x + i * length + k) : T(0);
      }
      transpose_square(square);
      NTKBATCH_UNROLL for (int i = 0; i < kL; ++i) to[(k + i) * stride] = square[i];
    }
  }
  for (; k < length; ++k) {
    T* lanes = to[k * stride].lanes();
    for (int i = 0; i < kL; ++i) lanes[i] = i < live ? x[i * length + k] : 0;
  }
}

// The reverse, for one square: lane i of its vectors goes to the row `to + i * length`.
template <class T>
NTKBATCH_INLINE void untranspose(const Pack<T>* from, Index stride, Index live, T* to,
                                 Index length) {
  Pack<T> square[kLanes<T>];
  NTKBATCH_UNROLL for (int i = 0; i < kLanes<T>; ++i) square[i] = from[i * stride];
  transpose_square(square);
  NTKBATCH_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
    if (i < live) __builtin_memcpy(to + i * length, square + i, sizeof(Pack<T>));
  }
}

// The places of a vector of examples in their set. Only sets of 2^24 would exhaust float32.
template <class T>
Pack<T> numbers_from(Index first) {
  Pack<T> numbers;
  for (int i = 0; i < kLanes<T>; ++i) numbers.lanes()[i] = first + i;
  return numbers;
}

// Where the examples for a vector's lanes are, among tables that each hold a vector of examples.
template <class T>
class LanePlaces {
  using V = Pack<T>;
  static constexpr int kL = kLanes<T>;

 public:
  LanePlaces(const Index* examples, Index length) : length_(length) {
    for (int lane = 0; lane < kL; ++lane) {
      places_[lane] = examples[lane] / kL * length * kL + examples[lane] % kL;
      in_order_ &= examples[lane] == examples[0] / kL * kL + lane;
      alike_ &= examples[lane] == examples[0];
    }
  }

  void gather(const V* tables, V* to) const {
    for (Index i = 0; i < length_; ++i) {
      const T* from = tables[i].lanes();
      if (in_order_) {
        to[i] = tables[places_[0] / kL + i];
      } else if (alike_) {
        to[i] = from[places_[0]];
      } else {
        NTKBATCH_UNROLL for (int lane = 0; lane < kL; ++lane) to[i].lanes()[lane] =
            from[places_[lane]];
      }
    }
  }

  // The transpose of `gather`.
  void add_back(const V* from, V* tables) const {
    for (Index i = 0; i < length_; ++i) {
      T* to = tables[i].lanes();
      if (in_order_) {
        tables[places_[0] / kL + i] += from[i];
      } else if (alike_) {
        to[places_[0]] += sum_of_lanes(from[i]);
      } else {
        for (int lane = 0; lane < kL; ++lane) to[places_[lane]] += from[i].lanes()[lane];
      }
    }
  }

 private:
  Index length_, places_[kL];
  bool in_order_ = true, alike_ = true;
};

// A call as its kernels see it: the larger set runs along the vector lanes, as the columns.
template <class T>
struct Sides {
  const T *rows, *columns;
  Index n_rows, n_columns, row_stride, column_stride, matrix_size;
  T *nngp, *ntk;  // null if not wanted
  bool swapped;

  explicit Sides(const Call& call) {
    const bool swap = swapped = call.n1 > call.n2 && call.n2 < 4 * kLanes<T>;
    rows = static_cast<const T*>(swap ? call.x2 : call.x1);
    columns = static_cast<const T*>(swap ? call.x1 : call.x2);
    n_rows = swap ? call.n2 : call.n1, n_columns = swap ? call.n1 : call.n2;
    row_stride = swap ? 1 : call.n2, column_stride = swap ? call.n2 : 1;
    if (call.header->job == kVariances) n_rows = 1;
    matrix_size = n_rows * n_columns;
    nngp = call.header->wants_nngp ? static_cast<T*>(call.nngp) : nullptr;
    ntk = call.header->wants_ntk ? static_cast<T*>(call.ntk) : nullptr;
  }
};

}  // namespace
}  // namespace ntkbatch
