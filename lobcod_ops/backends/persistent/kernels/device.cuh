// All that the kernels ask of a GPU. NVRTC has no standard headers, so none is included.
// The tests substitute a header of the same name, and so run the kernels on the host.
#pragma once

#define DEVICE __device__ __forceinline__
#define KERNEL(max_threads, blocks_per_sm) extern "C" __global__ __launch_bounds__(max_threads, blocks_per_sm)
#define BY_VALUE const __grid_constant__

using uint32_t = unsigned;

namespace lobcod {

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int thread_count() { return blockDim.x; }
DEVICE int block_index() { return blockIdx.x; }
DEVICE void sync_block() { __syncthreads(); }
DEVICE float shuffle_xor(float value, int lane_mask) { return __shfl_xor_sync(0xffffffff, value, lane_mask); }
DEVICE int reduce_warp_max(int value) { return __reduce_max_sync(0xffffffff, value); }

DEVICE float as_float(uint32_t bits) { return __uint_as_float(bits); }
DEVICE uint32_t as_bits(float value) { return __float_as_uint(value); }
DEVICE uint32_t multiply_high(uint32_t a, uint32_t b) { return __umulhi(a, b); }

// Unlike fmaxf, this propagates a NaN.
DEVICE float relu(float value) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));
  return value;
}

DEVICE uint32_t pack_halves(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// sum (16 x 8) += a (16 x 16) b (16 x 8) over a warp, with pairs of float16 operands. Lane 4g + t holds
//   a: (g, 2t) (g + 8, 2t) (g, 2t + 8) (g + 8, 2t + 8)     b: (2t, g) (2t + 8, g)
//   sum: (g, 2t) (g, 2t + 1) (g + 8, 2t) (g + 8, 2t + 1)
DEVICE void mma_halves(float (&sum)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Memory is addressed in 32-bit words, typed as floats whatever they hold.
using Shared = float*;

// Part of the block's dynamic shared memory. Only the tests check word_count.
DEVICE Shared shared_words(int first, int /*word_count*/) {
  extern __shared__ __align__(16) float words[];
  return words + first;
}

DEVICE uint32_t get_address(Shared word) { return __cvta_generic_to_shared(word); }

template <int kCount>
DEVICE void load_shared_vector(Shared from, uint32_t (&words)[kCount]) {
  struct __align__(4 * kCount) Vector {
    uint32_t words[kCount];
  };
  const Vector vector = *reinterpret_cast<const Vector*>(from);
#pragma unroll
  for (int i = 0; i < kCount; ++i) words[i] = vector.words[i];
}

// A load that the compiler does not merge with an earlier one, so the value holds no register in between.
DEVICE float reload_shared(Shared from) { return *static_cast<volatile float*>(from); }

// Two 8 x 8 matrices of float16 in 64 consecutive words. Lane 4g + t gets entries (2t, g) and (2t + 1, g) of each.
DEVICE void load_transposed_matrices(Shared first, uint32_t (&pairs)[2]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(pairs[0]), "=r"(pairs[1])
               : "r"(get_address(first + threadIdx.x % 16 * 4))
               : "memory");
}

// Starts to copy 1 or 4 aligned words. The calling thread sees them after wait_for_copies.
template <int kCount>
DEVICE void copy_words_async(Shared to, const float* from) {
  if constexpr (kCount == 4) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(get_address(to)), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(get_address(to)), "l"(from) : "memory");
  }
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE float load(const float* from) { return __ldg(from); }

// Given an `if`, the compiler would branch around each load, and wait for one before it starts the next.
DEVICE float load_or_zero(bool predicate, const float* from) {
  float value = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.nc.f32 %0, [%2]; }"
               : "+f"(value)
               : "r"(int{predicate}), "l"(from));
  return value;
}

DEVICE void store(float* to, float value) { __stwb(to, value); }
DEVICE void store_pair(float* to, float first, float second) {
  __stwb(reinterpret_cast<float2*>(to), make_float2(first, second));
}

// For memory that only a later launch reads: it is the first to leave the caches.
DEVICE void store_streaming(float* to, float value) { __stcs(to, value); }

// Each address has one writer, so the order of the sum is fixed.
DEVICE void accumulate(float* to, float value) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(to), "f"(value));
}

// A message is a value and a tag in one 64-bit word. They arrive together, so no fence is needed.
DEVICE void send_message(float* to, float value, uint32_t tag) {
  asm volatile("{ .reg .b64 m; mov.b64 m, {%1, %2}; st.relaxed.gpu.global.b64 [%0], m; }" ::"l"(to),
               "r"(as_bits(value)), "r"(tag));
}

// Leaves value and tag as they are unless predicate holds. A branch would serialise the loads.
DEVICE void poll_message_if(bool predicate, const float* from, float& value, uint32_t& tag) {
  unsigned long long message = as_bits(value) | static_cast<unsigned long long>(tag) << 32;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.relaxed.gpu.global.b64 %0, [%2]; }"
               : "+l"(message)
               : "r"(int{predicate}), "l"(from));
  value = as_float(message), tag = message >> 32;
}

// Called between two polls. The emulator then runs other blocks.
DEVICE void yield_to_other_blocks() {}

}  // namespace lobcod
