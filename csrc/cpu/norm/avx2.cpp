// The spectral norm for AVX2 with FMA.
#define LOBCOD_LANES 8
#define LOBCOD_FIND_PEAKS find_avx2_peaks
#include "search.h"
