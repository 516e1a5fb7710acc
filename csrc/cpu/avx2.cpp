// The kernels for AVX2 with FMA.
#define LOBCOD_LANES 8
#define LOBCOD_REGISTERS 16
#define LOBCOD_MAKE_LAYER make_avx2_layer
#include "kernels/make_layer.h"
