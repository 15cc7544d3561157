// What lets a header compile for a CPU and for a GPU, where there is no standard library.
#pragma once

#if defined(__CUDACC_RTC__)
namespace std {
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
}  // namespace std
#else
#include <cstddef>
#include <cstdint>
#endif

// A function that a GPU runs too is NTKBATCH_INLINE, NTKBATCH_SHARED or constexpr.
#if defined(__CUDACC__)
#define NTKBATCH_ALWAYS __attribute__((always_inline))
#define NTKBATCH_UNROLL _Pragma("unroll")
#define NTKBATCH_SHARED __device__ inline
#elif defined(NTKBATCH_SANITIZE)  // Instrumented, the inlined code takes many minutes to compile.
#define NTKBATCH_ALWAYS
#define NTKBATCH_UNROLL
#define NTKBATCH_SHARED inline
#else
#define NTKBATCH_ALWAYS __attribute__((always_inline))
#define NTKBATCH_UNROLL _Pragma("GCC unroll 24")
#define NTKBATCH_SHARED inline
#endif
#define NTKBATCH_INLINE NTKBATCH_SHARED NTKBATCH_ALWAYS
#if defined(__CUDACC__)
#define NTKBATCH_ROLLED _Pragma("unroll 1")
#else
#define NTKBATCH_ROLLED
#endif

namespace ntkbatch {

using Index = std::int64_t;

// Of internal linkage, so that the code of one instruction set never calls another's copy.
namespace {

constexpr Index least(Index a, Index b) { return a < b ? a : b; }
constexpr Index most(Index a, Index b) { return a > b ? a : b; }
constexpr Index clamp(Index x, Index low, Index high) { return most(low, least(x, high)); }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index magnitude(Index a) { return a < 0 ? -a : a; }

template <class T>
struct Number {
  static constexpr bool kIsDouble = sizeof(T) == sizeof(double);
  static constexpr T kTiny = kIsDouble ? 0x1p-1022 : 0x1p-126;
  static constexpr T kEpsilon = kIsDouble ? 0x1p-52 : 0x1p-23;
  static constexpr int kFractionBits = kIsDouble ? 52 : 23;
};

template <class T>
NTKBATCH_INLINE T infinity() {
#if defined(__CUDACC__)
  return __int_as_float(0x7f800000);
#else
  return __builtin_inff();
#endif
}

template <class... Types>
struct List {
  static constexpr int kSize = sizeof...(Types);
};

template <int Place, class Types>
struct Item;

template <int Place, class First, class... Rest>
struct Item<Place, List<First, Rest...>> : Item<Place - 1, List<Rest...>> {};

template <class First, class... Rest>
struct Item<0, List<First, Rest...>> {
  using Type = First;
};

}  // namespace
}  // namespace ntkbatch
