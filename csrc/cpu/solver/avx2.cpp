// The solver for AVX2 with FMA.
#define LOBCOD_LANES 8
#define LOBCOD_REGISTERS 16
#define LOBCOD_MAKE_PURSUIT make_avx2_pursuit
#include "batch.h"
