// AVX-512's shapes in generic vectors: slow, but any processor can test them.
//
// GCC cuts these vectors into pieces, and would reorder the pieces of two that partly overlap in memory.
#pragma GCC optimize("no-strict-aliasing")
#define LOBCOD_LANES 16
#define LOBCOD_REGISTERS 32
#define LOBCOD_MAKE_LAYER make_emulated512_layer
#include "kernels/make_layer.h"
