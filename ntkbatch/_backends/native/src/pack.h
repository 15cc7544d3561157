// `Pack`, the type that formulas are written over: vectors on a CPU, and one number on a GPU.
#pragma once

#if defined(NTKBATCH_CUDA)
#include "../../cuda/src/lane.cuh"
#else
#include "simd.h"
#endif
