// Compiled once for each instruction set, with NTKBATCH_KERNELS naming the table to define.
//
// Everything in the headers below has internal linkage and calls no inline function of the
// standard library. Otherwise the linker could pick an AVX-512 copy of one for the baseline's use.
#include "backward/dense_gradients.h"
#include "backward/image_gradients.h"

namespace ntkbatch {
namespace {

// What either of two computations needs, which take turns.
Resources either(const Resources& a, const Resources& b) {
  return {most(a.scratch_bytes, b.scratch_bytes), int(least(a.workers, b.workers))};
}

bool may_redo(const Call& call) { return call.header->wants_ntk && has_relu(*call.header, 0); }

template <class T>
Resources resources(const Call& call) {
  if (call.header->dense) return Dense<T>(call).resources();
  Resources first = Images<T>(call).resources();
  return may_redo(call) ? either(first, Images<double, T>(call).resources()) : first;
}

template <class T>
void run(const Call& call, Team* team) {
  if (call.header->dense) return Dense<T>(call).run(team);
  // Blocks in which float32 may have lost an angle are computed again in float64.
  auto redo = [&](const Region& region) {
    Images<double, T>(call).run(team, region, [](const Region&) {});
  };
  Images<T> images(call);
  for (Index set = 0; set < call.sets; ++set) images.run(team, images.whole(set), redo);
}

template <class T>
Resources backward_resources(const Call& call) {
  const Gradients none{};
  if (call.header->dense) return DenseGradients<T>(call, none).resources();
  Resources first = ImageGradients<T>(call, none).resources();
  return may_redo(call) ? either(first, ImageGradients<double, T>(call, none).resources()) : first;
}

template <class T>
void run_backward(const Call& call, const Gradients& gradients, Team* team) {
  if (call.header->dense) return DenseGradients<T>(call, gradients).run(team);
  auto redo = [&](const Region& region) {
    ImageGradients<double, T>(call, gradients).run(team, region, [](const Region&) {});
  };
  ImageGradients<T> images(call, gradients);
  images.run(team, images.whole(), redo);
}

template <class T>
constexpr Kernels kKernels{kLanes<T>, resources<T>, run<T>, backward_resources<T>, run_backward<T>};

}  // namespace

const Kernels NTKBATCH_KERNELS[2] = {kKernels<float>, kKernels<double>};

}  // namespace ntkbatch
