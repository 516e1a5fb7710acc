// All that the kernels ask of a GPU. The tests put a header of the same name first on the include path,
// and so run the kernels on the host.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#define DEVICE __device__ __forceinline__
#define KERNEL(max_threads) __global__ __launch_bounds__(max_threads, 1)
#define BY_VALUE const __grid_constant__

namespace lobcod {

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int thread_count() { return blockDim.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }

template <class T>
DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(0xffffffff, value, lane);
}

// The block's dynamic shared memory, from a word onward. Whole warps call this. Only the tests look at the length.
using Shared = float*;
DEVICE Shared shared_words(int first, int /*count*/) {
  extern __shared__ float words[];
  // The shuffle hides where the address comes from. Otherwise sm_90 code reads it from a slow register at each use.
  const uint32_t address = __cvta_generic_to_shared(words + first);
  return static_cast<float*>(__cvta_shared_to_generic(shuffle(address, 0)));
}

DEVICE uint32_t address_of(Shared word) { return __cvta_generic_to_shared(word); }

// `pointer + floats` in one instruction. Left to itself, the compiler folds such a sum into the arithmetic around it,
// and then repeats all of that arithmetic at each use.
template <class Float>
DEVICE Float* moved(Float* pointer, int floats) {
  asm("mad.wide.s32 %0, %1, 4, %0;" : "+l"(pointer) : "r"(floats));
  return pointer;
}

DEVICE Shared moved_shared(Shared word, int words) {
  uint32_t address = address_of(word);
  asm("mad.lo.s32 %0, %1, 4, %0;" : "+r"(address) : "r"(words));
  return static_cast<float*>(__cvta_shared_to_generic(address));
}

DEVICE float load(const float* from) { return __ldg(from); }
DEVICE void store(float* to, float value) { *to = value; }
DEVICE void store_pair(float* to, float first, float second) { *reinterpret_cast<float2*>(to) = {first, second}; }
DEVICE float load_own(const float* from) { return *from; }  // From memory that this launch also writes.

// The accesses below happen only if `wanted`. Given an `if`, the compiler branches around each one and works its
// address out afresh, which costs ten instructions where a predicate costs none.
#define ONLY_IF(wanted, instruction) "{ .reg .pred p; setp.ne.b32 p, " wanted ", 0; @p " instruction "; }"

DEVICE float load_or_zero(bool wanted, const float* from) {
  float value = 0;
  asm volatile(ONLY_IF("%1", "ld.global.nc.f32 %0, [%2]") : "+f"(value) : "r"(int{wanted}), "l"(from));
  return value;
}

// Sixteen aligned bytes. They may reach past a code's last element, so its storage is padded to hold them.
// What is read for the last time is the first to leave L2, which keeps more of the new code there for the next step.
template <bool kLastUse>
DEVICE void load_quad_if(bool wanted, const float* from, float (&quad)[4]) {
#define LOAD_QUAD(policy)                                                         \
  asm volatile(ONLY_IF("%4", "ld.global" policy ".v4.f32 {%0, %1, %2, %3}, [%5]") \
               : "+f"(quad[0]), "+f"(quad[1]), "+f"(quad[2]), "+f"(quad[3])       \
               : "r"(int{wanted}), "l"(from))
  if constexpr (kLastUse) {
    LOAD_QUAD(".cs.nc");
  } else {
    LOAD_QUAD(".nc");
  }
#undef LOAD_QUAD
}

DEVICE void store_if(bool wanted, float* to, float value) {
  asm volatile(ONLY_IF("%0", "st.global.f32 [%1], %2")::"r"(int{wanted}), "l"(to), "f"(value));
}

DEVICE void store_quad_if(bool wanted, float* to, const float (&quad)[4]) {
  asm volatile(ONLY_IF("%0", "st.global.v4.f32 [%1], {%2, %3, %4, %5}")::"r"(int{wanted}), "l"(to), "f"(quad[0]),
               "f"(quad[1]), "f"(quad[2]), "f"(quad[3]));
}

DEVICE void store_shared_if(bool wanted, Shared to, float value) {
  asm volatile(ONLY_IF("%0", "st.shared.f32 [%1], %2")::"r"(int{wanted}), "r"(address_of(to)), "f"(value) : "memory");
}

// Each lane names four aligned words, and lanes 8i to 8i + 7 together name the rows of matrix i.
// Lane 4g + t gets entry (g, t) of each matrix.
DEVICE void load_matrices(Shared row, float (&entries)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=f"(entries[0]), "=f"(entries[1]), "=f"(entries[2]), "=f"(entries[3])
               : "r"(address_of(row)));
}

// Starts to copy one word, or a zero if it is not `wanted`. The thread sees it after `wait_for_copies`.
DEVICE void copy_async(Shared to, const float* from, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address_of(to)), "l"(from), "r"(wanted ? 4 : 0));
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE uint32_t multiply_high(uint32_t a, uint32_t b) { return __umulhi(a, b); }

DEVICE float rough_reciprocal(float value) {  // Within one unit in the last place.
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Unlike fmaxf, this keeps a NaN.
DEVICE float relu(float value) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));
  return value;
}

DEVICE float round_to_tf32(float value) {
  uint32_t bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return __uint_as_float(bits);
}

// sum (16 x 8) += a (16 x 8) b (8 x 8) over a warp, with the operands cut to TF32. Lane 4g + t holds
//   a: (g, t) (g + 8, t) (g, t + 4) (g + 8, t + 4)     b: (t, g) (t + 4, g)
//   sum: (g, 2t) (g, 2t + 1) (g + 8, 2t) (g + 8, 2t + 1)
DEVICE void mma(float (&sum)[4], const float (&a)[4], const float (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[3])),
        "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  throw std::runtime_error(std::string("a CUDA kernel could not be launched: ") + cudaGetErrorString(error));
}

// Launches on the current device.
template <auto kernel, class Grid, class... Arguments>
void launch(const Grid& grid, uintptr_t stream, const Arguments&... arguments) {
  // A kernel must ask, on each device, for more than 48 KB of shared memory. All threads ask for the same.
  static thread_local int prepared_device = -1;
  int device;
  check(cudaGetDevice(&device));
  if (device != prepared_device) {
    int limit;
    check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
    prepared_device = device;
  }
  kernel<<<grid.blocks, grid.threads, grid.shared_bytes, reinterpret_cast<cudaStream_t>(stream)>>>(arguments...);
  check(cudaGetLastError());
}

}  // namespace lobcod
