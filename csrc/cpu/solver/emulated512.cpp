// AVX-512's shapes in generic vectors: slow, but any processor can test them.
#pragma GCC optimize("no-strict-aliasing")  // See ../emulated512.cpp.
#define LOBCOD_LANES 16
#define LOBCOD_REGISTERS 32
#define LOBCOD_MAKE_PURSUIT make_emulated512_pursuit
#include "batch.h"
