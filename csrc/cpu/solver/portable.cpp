// The solver for the compiler's baseline, such as SSE2 or NEON.
#if !defined(__SSE2__) && !defined(__ARM_NEON)
#pragma GCC optimize("no-strict-aliasing")  // See ../emulated512.cpp.
#endif
#define LOBCOD_LANES 4
#ifdef __aarch64__
#define LOBCOD_REGISTERS 32
#else
#define LOBCOD_REGISTERS 16
#endif
#define LOBCOD_MAKE_PURSUIT make_portable_pursuit
#include "batch.h"
