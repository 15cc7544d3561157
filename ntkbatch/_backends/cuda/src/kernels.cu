// The kernels of one variant, which is compiled at its first use. It is set by three macros:
//
//   NTKBATCH_REAL    float or double
//   NTKBATCH_NTK     whether cells hold the NTK
//   NTKBATCH_LISTED  a bit for each of `Activations` that the network has
#define NTKBATCH_CUDA

#include "pairs.cuh"

#if defined(__CUDACC__)
extern __shared__ double shared_memory[];
#endif

using ntkbatch::kMostThreads;
using ntkbatch::Launch;
using Real = NTKBATCH_REAL;

extern "C" {

__global__ void prepare_call(const __grid_constant__ Launch launch) {
  ntkbatch::prepare_call<Real>(launch);
}

__global__ void fill_tables(const __grid_constant__ Launch launch) {
  ntkbatch::fill_tables<Real>(launch);
}

__global__ void choose_pairs(const __grid_constant__ Launch launch) {
  ntkbatch::choose_pairs<Real, NTKBATCH_NTK>(launch);
}

__global__ void __launch_bounds__(kMostThreads, 1)
    run_strips(const __grid_constant__ Launch launch) {
  ntkbatch::run_stages<Real, NTKBATCH_NTK, ntkbatch::kStripRows<Real>>(launch, shared_memory);
}

__global__ void __launch_bounds__(kMostThreads, 1)
    run_cells(const __grid_constant__ Launch launch) {
  ntkbatch::run_stages<Real, NTKBATCH_NTK, 1>(launch, shared_memory);
}

__global__ void write_results(const __grid_constant__ Launch launch) {
  ntkbatch::write_results<Real, NTKBATCH_NTK>(launch);
}
}
