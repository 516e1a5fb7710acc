// The spectral norm for the compiler's baseline, such as SSE2 or NEON.
#if !defined(__SSE2__) && !defined(__ARM_NEON)
#pragma GCC optimize("no-strict-aliasing")  // See ../emulated512.cpp.
#endif
#define LOBCOD_LANES 4
#define LOBCOD_FIND_PEAKS find_portable_peaks
#include "search.h"
