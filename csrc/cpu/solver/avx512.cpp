// The solver for AVX-512.
#define LOBCOD_LANES 16
#define LOBCOD_REGISTERS 32
#define LOBCOD_MAKE_PURSUIT make_avx512_pursuit
#include "batch.h"
