// The geometry of a fold: the offsets that one group of threads takes through a stage together.
//
// Along an axis of length n the offset d has n - |d| cells, so on its own it would leave most
// threads idle. The offsets d and d - n have n cells between them, and lie end to end on one
// canvas. No window crosses the seam, unless the padding is circular.
#pragma once

#include "../../native/src/offsets.h"

namespace ntkbatch {
namespace {

// Along one axis, as the stage outputs them. `second` is negative, or 0 if there is none.
struct Fold {
  int first, second;

  constexpr bool is_zero() const { return !first; }
  constexpr bool reaches(int reach) const {
    return (first < 0 ? -first : first) <= reach || (second && -second <= reach);
  }
};

// The folds of joined stages along one axis. Number 0 is the offset 0, alone.
struct Folds {
  int reach;
  bool folded;  // Offsets that are all short fill the canvas by themselves.

  constexpr Folds(const Stage& head, Pass pass, int axis)
      : reach(head.reach[pass][axis]), folded(4 * (reach + 1) > 3 * head.pool[axis].in) {}

  constexpr int count() const { return folded ? reach + 1 : 2 * reach + 1; }
  constexpr Fold operator[](int i) const {
    return {i <= reach ? i : i - count(), folded && i ? i - count() : 0};
  }
};

// One offset's part of a canvas along one axis.
struct Piece {
  int offset, start, length;

  constexpr int position1(int cell) const { return cell - start + (offset < 0 ? -offset : 0); }
  constexpr int position2(int cell) const { return cell - start + (offset > 0 ? offset : 0); }
};

// A fold's cells along one axis, in an image of n positions whose offsets are `spacing` apart.
struct Line {
  Piece first, second;

  constexpr Line(int n, Fold fold, int spacing)
      : first{fold.first * spacing, 0, cells(n, fold.first * spacing)},
        second{fold.second * spacing, first.length,
               fold.second ? cells(n, fold.second * spacing) : 0} {}

  constexpr int length() const { return first.length + second.length; }
  constexpr bool in_first(int cell) const { return cell < first.length; }
  constexpr Piece piece(bool is_first) const {
    return {is_first ? first.offset : second.offset, is_first ? 0 : second.start,
            is_first ? first.length : second.length};
  }
  constexpr Piece at(int cell) const { return piece(in_first(cell)); }

 private:
  static constexpr int cells(int n, int offset) {
    int left = n - (offset < 0 ? -offset : offset);
    return left > 0 ? left : 0;
  }
};

constexpr int output_spacing(const Step& step, int axis) {
  int stride = step.slide[axis].stride;
  return stride == 1 ? step.spacing[axis] : step.spacing[axis] / stride;
}

// The most cells that any fold has along an axis, at any step of the stages joined to `head`.
NTKBATCH_SHARED int longest_line(const Header* header, const Stage& head, Pass pass, int axis) {
  const Folds folds(head, pass, axis);
  Index longest = 0;
  auto take = [&](int n, int spacing) {  // The length is convex in the number of the fold.
    const int ends[] = {0, folds.count() > 1, folds.count() - 1};
    for (int i : ends) longest = most(longest, Line(n, folds[i], spacing).length());
  };
  take(head.in[axis], head.spacing[axis]);
  for (const Stage* stage = &head;; stage = stages_of(header) + stage->next) {
    for (int s = stage->first_step; s < stage->end_step; ++s) {
      const Step& step = steps_of(header)[s];
      take(step.slide[axis].in, step.spacing[axis]);
    }
    if (!stage->next) return longest;
  }
}

}  // namespace
}  // namespace ntkbatch
