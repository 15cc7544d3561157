// What crosses from Python to the kernels: plain data, the same for every instruction set.
#pragma once

#include "portable.h"

namespace ntkbatch {

// A schedule is one array of int32: a Header, its Stages, its Steps, then the bits of the floats
// that its activations read. schedule.py writes it.
enum Job : std::int32_t { kRectangle, kTriangle, kVariances };
enum Activation : std::int32_t { kLinear, kRelu, kListed };  // Those of activations.h follow.
// A step with one of these has no window, weights or activation. `scalings.h` has their formulas.
enum Scaling : std::int32_t { kUnscaled, kNormEach, kNormAll, kMask, kDropout };
enum Sink : std::int32_t { kPool, kMeanOfAll, kMeanOfDiagonal };
enum Pass : std::int32_t { kPairs, kSelves };
// What of a pair an activation needs with more digits than K has. Cells with the NTK have those.
enum Sensitivity : std::int32_t { kToCovariance, kToDistance, kToAngle };

constexpr int kMostParameters = 8;

// A sliding window along one axis. Output i reads `size` inputs, `dilation` apart, from
// i * stride - before. A pool's dilation is 1.
struct Slide {
  std::int32_t in, out, size, stride, before, wraps, dilation;
};

// buffer[target] = activation(gain affine(window(buffer[source]))), or the sum of two buffers.
struct Step {
  std::int32_t source, addend, target;  // addend is -1 unless this is a sum
  std::int32_t activation, sensitivity;
  std::int32_t degree, data;   // its `Fixed`; the data start at this place among the floats
  std::int32_t scaling, mask;  // mask is where its factors start in a table
  // Places in a set of coefficients.
  std::int32_t w_var, b_var, ntk_gain, ntk_bias, gain, parameters[kMostParameters];
  std::int32_t table;       // where its per-example values start
  std::int32_t spacing[2];  // its input's offset, per unit of its stage's output offset
  Slide slide[2];
};

// Steps that keep offsets apart, then a sink that mixes them.
//
// A readout ends a stage too, and the stages of its tail follow. Then a stage `resumes` from
// the buffers that the first one left. Stages that are joined so run together, offset by offset.
struct Stage {
  std::int32_t first_step, tail_step, end_step;  // no other stage reads the steps from tail_step on
  std::int32_t result;
  std::int32_t output;         // the result of the call that it leads to
  std::int32_t resumes, next;  // next is the stage that resumes from this one, or 0
  std::int32_t variances;  // the table of its input's variances, or -1 if no activation needs it
  std::int32_t in[2], spacing[2], cyclic[2];
  std::int32_t reach[2][2];  // by Pass and axis: the largest output offset needed, or -1 for none
  std::int32_t own_reach[2][2];  // the same, without the needs of the stages that resume from it
  std::int32_t sink, normalize_edges;
  Slide pool[2];
};

struct Header {
  std::int32_t instruction_set, cores, job, wants_nngp, wants_ntk;
  std::int32_t dense, channels, masks, stages, steps, buffers, outputs;
  std::int32_t table;  // per-example values that the pairs read
  std::int32_t work;   // cells that one pair takes through steps, capped
  std::int32_t floats;
};

namespace {

NTKBATCH_SHARED const Stage* stages_of(const Header* header) {
  return reinterpret_cast<const Stage*>(header + 1);
}

NTKBATCH_SHARED const Step* steps_of(const Header* header) {
  return reinterpret_cast<const Step*>(stages_of(header) + header->stages);
}

NTKBATCH_SHARED const float* floats_of(const Header* header) {
  return reinterpret_cast<const float*>(steps_of(header) + header->steps);
}

// An example is its values, pixel by pixel, and then the factors of each of its masks.
NTKBATCH_SHARED Index values_of(const Header* header) {
  return Index{stages_of(header)->in[0]} * stages_of(header)->in[1] * header->channels;
}

NTKBATCH_SHARED Index features_of(const Header* header) {
  return values_of(header) +
         Index{stages_of(header)->in[0]} * stages_of(header)->in[1] * header->masks;
}

// Whether a schedule of this many integers has the stages and the steps that it counts.
constexpr bool is_whole(const Header* header, Index integers) {
  const std::uint64_t bytes = integers * sizeof(std::int32_t);
  return bytes >= sizeof(Header) && bytes == sizeof(Header) + header->stages * sizeof(Stage) +
                                                 header->steps * sizeof(Step) +
                                                 header->floats * sizeof(float);
}

// A rectifier, or another activation that depends on the angle to first order.
NTKBATCH_SHARED bool has_relu(const Header& header, int first_step) {
  for (int s = first_step; s < header.steps; ++s) {
    if (steps_of(&header)[s].sensitivity == kToAngle) return true;
  }
  return false;
}

}  // namespace

// A table starts with the example's largest magnitude, which is NaN if any value is not finite.
// Its place in its set follows, and then the example itself.
constexpr Index kPeakPlace = 0, kNumberPlace = 1, kInputPlace = 2;

// Threads that share numbered tasks. `run` returns when all of its tasks are done.
struct Team {
  void (*run)(Team* team, Index tasks, void (*task)(void* data, Index task, int worker),
              void* data);
};

struct Call {
  const Header* header;
  Index n1, n2;
  Index sets, set_size;  // coefficients are (sets, set_size), and results (sets, outputs, n1, n2)
  const void *coefficients, *x1, *x2;
  void *nngp, *ntk, *scratch;
};

// What a backward pass adds to. Its `Call` has one set of coefficients, and holds the cotangents of
// the NNGP and the NTK in their places. Whatever is not given, or not wanted, is null.
struct Gradients {
  double* coefficients;
  void *x1, *x2;       // the second only for a rectangle
  bool of_parameters;  // whether those of the listed activations are wanted too
};

struct Resources {
  Index scratch_bytes;
  int workers;
};

// One precision in one instruction set.
struct Kernels {
  int lanes;
  Resources (*resources)(const Call& call);  // reads the header and the sizes alone
  void (*run)(const Call& call, Team* team);
  Resources (*backward_resources)(const Call& call);
  void (*run_backward)(const Call& call, const Gradients& gradients, Team* team);
};

// Each holds float32, then float64.
#if !defined(NTKBATCH_CUDA)
extern const Kernels kernels_baseline[2], kernels_neon[2], kernels_avx2[2], kernels_avx512[2];
#endif

}  // namespace ntkbatch
