// Included before every source, so that a library built on a new Linux loads on an old one.
// glibc 2.27 and 2.29 gave these functions new versions, which differ only in reporting errors.
#pragma once

#include <climits>  // Says whether the C library is glibc.

#if defined(__GLIBC__) && defined(__x86_64__)
#define NTKBATCH_OLDEST(name) __asm__(".symver " #name "," #name "@GLIBC_2.2.5");
#elif defined(__GLIBC__) && defined(__aarch64__)
#define NTKBATCH_OLDEST(name) __asm__(".symver " #name "," #name "@GLIBC_2.17");
#else
#define NTKBATCH_OLDEST(name)
#endif

NTKBATCH_OLDEST(exp)
NTKBATCH_OLDEST(exp2)
NTKBATCH_OLDEST(log)
NTKBATCH_OLDEST(log2)
NTKBATCH_OLDEST(pow)
NTKBATCH_OLDEST(expf)
NTKBATCH_OLDEST(exp2f)
NTKBATCH_OLDEST(logf)
NTKBATCH_OLDEST(log2f)
NTKBATCH_OLDEST(powf)
