// Compiled once for each instruction set, with NTKBATCH_KERNELS naming the table to define.
//
// Everything in the headers below has internal linkage and calls no inline function of the
// standard library. Otherwise the linker could pick an AVX-512 copy of one for the baseline's use.
#include "dense.h"
#include "images.h"

namespace ntkbatch {
namespace {

template <class T>
Resources resources(const Call& call) {
  if (call.header->dense) return Dense<T>(call).resources();
  Resources first = Images<T>(call).resources();
  if (!call.header->wants_ntk || !has_relu(*call.header, 0)) return first;
  Resources second = Images<double, T>(call).resources();
  return {most(first.scratch_bytes, second.scratch_bytes),
          int(least(first.workers, second.workers))};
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

}  // namespace

const Kernels NTKBATCH_KERNELS[2] = {{kLanes<float>, resources<float>, run<float>},
                                     {kLanes<double>, resources<double>, run<double>}};

}  // namespace ntkbatch
