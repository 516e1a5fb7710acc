// The kernels for AVX-512.
#define LOBCOD_LANES 16
#define LOBCOD_REGISTERS 32
#define LOBCOD_MAKE_LAYER make_avx512_layer
#include "kernels/make_layer.h"
