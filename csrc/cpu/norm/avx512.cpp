// The spectral norm for AVX-512.
#define LOBCOD_LANES 16
#define LOBCOD_FIND_PEAKS find_avx512_peaks
#include "search.h"
