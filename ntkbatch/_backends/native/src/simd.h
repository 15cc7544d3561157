// The vector type that the kernels are written over, and the only code that knows instruction sets.
#pragma once

#include <utility>

#include "call.h"

#if defined(NTKBATCH_AVX512) || defined(NTKBATCH_AVX2) || defined(__SSE2__)
#if !defined(__clang__)  // GCC 12 warns of a placeholder in its own AVX-512 header.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#elif defined(NTKBATCH_NEON)
#include <arm_neon.h>
#endif

namespace ntkbatch {
namespace {

#if defined(NTKBATCH_AVX512)
constexpr int kVectorBytes = 64, kRegisters = 32;
#define NTKBATCH_X86_OP(name) _mm512_##name
#elif defined(NTKBATCH_AVX2)
constexpr int kVectorBytes = 32, kRegisters = 16;
#define NTKBATCH_X86_OP(name) _mm256_##name
#elif defined(NTKBATCH_NEON)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#if defined(__SSE2__)
#define NTKBATCH_X86_OP(name) _mm_##name
#endif
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
struct Register;

template <>
struct Register<float> {
  typedef float Vector __attribute__((vector_size(kVectorBytes)));
  typedef std::int32_t Bits __attribute__((vector_size(kVectorBytes)));
  typedef std::uint32_t Unsigned __attribute__((vector_size(kVectorBytes)));
};

template <>
struct Register<double> {
  typedef double Vector __attribute__((vector_size(kVectorBytes)));
  typedef std::int64_t Bits __attribute__((vector_size(kVectorBytes)));
  typedef std::uint64_t Unsigned __attribute__((vector_size(kVectorBytes)));
};

using Floats = Register<float>::Vector;
using Doubles = Register<double>::Vector;

#if defined(NTKBATCH_X86_OP)
NTKBATCH_INLINE Floats root(Floats x) { return NTKBATCH_X86_OP(sqrt_ps)(x); }
NTKBATCH_INLINE Doubles root(Doubles x) { return NTKBATCH_X86_OP(sqrt_pd)(x); }
NTKBATCH_INLINE Floats larger(Floats a, Floats b) { return NTKBATCH_X86_OP(max_ps)(a, b); }
NTKBATCH_INLINE Doubles larger(Doubles a, Doubles b) { return NTKBATCH_X86_OP(max_pd)(a, b); }
#else
template <class V>
NTKBATCH_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}
#if defined(NTKBATCH_NEON)
NTKBATCH_INLINE Floats root(Floats x) { return vsqrtq_f32(x); }
NTKBATCH_INLINE Doubles root(Doubles x) { return vsqrtq_f64(x); }
#else
template <class V>
NTKBATCH_INLINE V root(V x) {
  for (unsigned lane = 0; lane < sizeof x / sizeof x[0]; ++lane) x[lane] = __builtin_sqrt(x[lane]);
  return x;
}
#endif
#endif

#if defined(NTKBATCH_AVX512) || defined(NTKBATCH_AVX2)
NTKBATCH_INLINE Floats fused(Floats a, Floats b, Floats c) {
  return NTKBATCH_X86_OP(fmadd_ps)(a, b, c);
}
NTKBATCH_INLINE Doubles fused(Doubles a, Doubles b, Doubles c) {
  return NTKBATCH_X86_OP(fmadd_pd)(a, b, c);
}
#elif defined(NTKBATCH_NEON)
NTKBATCH_INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
NTKBATCH_INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
#else
template <class V>
NTKBATCH_INLINE V fused(V a, V b, V c) {
  return a * b + c;
}
#endif

#if defined(NTKBATCH_AVX512)  // GCC does not merge the selection into the subtraction by itself.
NTKBATCH_INLINE Floats masked_difference(Floats a, Floats b, Floats c, Floats otherwise) {
  return _mm512_mask_sub_ps(otherwise, _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), a, c);
}
NTKBATCH_INLINE Doubles masked_difference(Doubles a, Doubles b, Doubles c, Doubles otherwise) {
  return _mm512_mask_sub_pd(otherwise, _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ), a, c);
}
#else
template <class V>
NTKBATCH_INLINE V masked_difference(V a, V b, V c, V otherwise) {
  return a < b ? a - c : otherwise;
}
#endif

#define NTKBATCH_EACH(expression)                                       \
  Pack result;                                                          \
  NTKBATCH_UNROLL for (int i = 0; i < N; ++i) result.v[i] = expression; \
  return result

// N vectors in step. Their instructions alternate, which hides the latency of long formulas.
template <class T, int N = 1>
struct Pack {
  using Vector = typename Register<T>::Vector;
  using Bits = typename Register<T>::Bits;
  using Scalar = T;
  using Ref = const Pack&;
  Vector v[N];

  Pack() = default;
  NTKBATCH_INLINE Pack(T value) {
    NTKBATCH_UNROLL for (int i = 0; i < N; ++i) v[i] = value - Vector{};
  }

  // Vectors that lie `stride` apart, or one value from each of those places in every lane.
  static NTKBATCH_INLINE Pack load(const Pack<T>* from, Index stride = 1) {
    NTKBATCH_EACH(from[i * stride].v[0]);
  }
  static NTKBATCH_INLINE Pack broadcast(const T* from, Index stride) {
    NTKBATCH_EACH(from[i * stride] - Vector{});
  }
  static NTKBATCH_INLINE Pack load_unaligned(const T* from) {
    Pack result;
    __builtin_memcpy(&result, from, sizeof result);
    return result;
  }
  NTKBATCH_INLINE void store(Pack<T>* to, Index stride = 1) const {
    NTKBATCH_UNROLL for (int i = 0; i < N; ++i) to[i * stride].v[0] = v[i];
  }
  NTKBATCH_INLINE T* lanes() { return reinterpret_cast<T*>(v); }
  NTKBATCH_INLINE const T* lanes() const { return reinterpret_cast<const T*>(v); }

  friend NTKBATCH_INLINE Pack operator+(Ref a, Ref b) { NTKBATCH_EACH(a.v[i] + b.v[i]); }
  friend NTKBATCH_INLINE Pack operator-(Ref a, Ref b) { NTKBATCH_EACH(a.v[i] - b.v[i]); }
  friend NTKBATCH_INLINE Pack operator*(Ref a, Ref b) { NTKBATCH_EACH(a.v[i] * b.v[i]); }
  friend NTKBATCH_INLINE Pack operator/(Ref a, Ref b) { NTKBATCH_EACH(a.v[i] / b.v[i]); }
  friend NTKBATCH_INLINE Pack operator-(Ref a) { NTKBATCH_EACH(-a.v[i]); }
  NTKBATCH_INLINE void operator+=(Ref other) { *this = *this + other; }

  // a b + c
  friend NTKBATCH_INLINE Pack fma(Ref a, Ref b, Ref c) {
    NTKBATCH_EACH(fused(a.v[i], b.v[i], c.v[i]));
  }
  friend NTKBATCH_INLINE Pack sqrt(Ref a) { NTKBATCH_EACH(root(a.v[i])); }
  // Where an error of two roundings does no harm. On a GPU these are several times faster.
  friend NTKBATCH_INLINE Pack quick_sqrt(Ref a) { return sqrt(a); }
  friend NTKBATCH_INLINE Pack quick_ratio(Ref a, Ref b) { return a / b; }
  friend NTKBATCH_INLINE Pack abs(Ref a) {
    NTKBATCH_EACH((Vector)((Bits)a.v[i] & ~(Bits)(-Vector{})));
  }
  // The power of two whose biased exponent is in the last bits of `a`.
  friend NTKBATCH_INLINE Pack last_bits_as_exponent(Ref a) {
    NTKBATCH_EACH((Vector)((typename Register<T>::Unsigned)a.v[i] << Number<T>::kFractionBits));
  }
  // Both give `b` if either is NaN.
  friend NTKBATCH_INLINE Pack max(Ref a, Ref b) { NTKBATCH_EACH(larger(a.v[i], b.v[i])); }
  friend NTKBATCH_INLINE Pack min(Ref a, Ref b) { return if_less(a, b, a, b); }
  friend NTKBATCH_INLINE Pack if_less(Ref a, Ref b, Ref then, Ref otherwise) {
    NTKBATCH_EACH(a.v[i] < b.v[i] ? then.v[i] : otherwise.v[i]);
  }
  // if_less(a, b, a - c, otherwise)
  friend NTKBATCH_INLINE Pack difference_if_less(Ref a, Ref b, Ref c, Ref otherwise) {
    NTKBATCH_EACH(masked_difference(a.v[i], b.v[i], c.v[i], otherwise.v[i]));
  }
};

// The lanes of a and b in turn, from lane `First` on.
template <int First, class V, int... Lane>
NTKBATCH_INLINE V interleave(V a, V b, std::integer_sequence<int, Lane...>) {
  constexpr int kL = sizeof...(Lane);
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kL)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(First + Lane / 2 + Lane % 2 * kL)...});
#endif
}

// Each perfect shuffle brings the upper half of the lanes beside the lower.
template <class T>
NTKBATCH_INLINE T sum_of_lanes(const Pack<T>& values) {
  constexpr std::make_integer_sequence<int, kLanes<T>> kAll;
  auto sums = values.v[0];
  NTKBATCH_UNROLL for (int round = 0; round < __builtin_ctz(kLanes<T>); ++round) {
    sums = interleave<0>(sums, sums, kAll) + interleave<kLanes<T> / 2>(sums, sums, kAll);
  }
  return sums[0];
}

// log2(lanes) perfect shuffles swap the roles of vector and lane.
template <class T>
NTKBATCH_INLINE void transpose_square(Pack<T> (&square)[kLanes<T>]) {
  constexpr int kHalf = kLanes<T> / 2;
  constexpr std::make_integer_sequence<int, kLanes<T>> kAll;
  NTKBATCH_UNROLL for (int round = 0; round < __builtin_ctz(kLanes<T>); ++round) {
    typename Register<T>::Vector mixed[kLanes<T>];
    NTKBATCH_UNROLL for (int i = 0; i < kHalf; ++i) {
      mixed[2 * i] = interleave<0>(square[i].v[0], square[i + kHalf].v[0], kAll);
      mixed[2 * i + 1] = interleave<kHalf>(square[i].v[0], square[i + kHalf].v[0], kAll);
    }
    NTKBATCH_UNROLL for (int i = 0; i < kLanes<T>; ++i) square[i].v[0] = mixed[i];
  }
}

template <class T, int N>
NTKBATCH_INLINE bool any_less(const Pack<T, N>& a, T b) {
  auto less = a.v[0] < b;
  NTKBATCH_UNROLL for (int i = 1; i < N; ++i) less |= a.v[i] < b;
#if defined(NTKBATCH_AVX512)
  return _mm512_test_epi32_mask((__m512i)less, (__m512i)less);
#elif defined(NTKBATCH_X86_OP)
  return NTKBATCH_X86_OP(movemask_ps)((Floats)less);
#else
  bool any = false;
  for (int lane = 0; lane < kLanes<T>; ++lane) any |= less[lane] != 0;
  return any;
#endif
}

}  // namespace
}  // namespace ntkbatch
