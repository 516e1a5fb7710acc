// Converts the weights of a loop to scaled float16 operands, in the order in which lanes read them.
#include "layout.cuh"

namespace lobcod {

constexpr int kPackThreads = 512;
// Lower than that of the rows, so that the product of both scales stays normal for small inputs.
constexpr int kScaledWeightExponent = 127 + 10;

struct PackArguments {
  View weight, synthesis, step_size;
  float* packed;  // (steps, weight or synthesis, kPackedWords)
};

DEVICE float get_weight(const View& weight, int step, int atom, int tap) {
  if (atom >= kAtoms || tap >= kTaps) return 0;
  return load(weight.data +
              weight.get_offset(step, atom, tap / (kKernelY * kKernelX), tap / kKernelX % kKernelY, tap % kKernelX));
}

DEVICE int find_max_exponent(const View& weight, int step) {
  float magnitude = 0;
#pragma unroll 8
  for (int i = thread_index(); i < kAtoms * kTaps; i += kPackThreads) {
    magnitude = fmaxf(magnitude, fabsf(get_weight(weight, step, i / kTaps, i % kTaps)));
  }
  const Shared exponents = shared_words(0, kPackThreads / 32);
  const int exponent = reduce_warp_max(get_exponent(magnitude));
  if (thread_index() % 32 == 0) exponents[thread_index() / 32] = as_float(exponent);
  sync_block();
  return reduce_warp_max(as_bits(exponents[thread_index() % (kPackThreads / 32)]));
}

// A block writes one operand: that of the analysis or of the synthesis, for one weight of one step.
// The scales take in the step size and the residual's minus sign, which makes both passes the same recurrence.
KERNEL(kPackThreads, 1) void pack(BY_VALUE PackArguments arguments) {
  const int step = block_index() / 4;
  const bool is_synthesis_weight = block_index() / 2 % 2, is_synthesis_operand = block_index() % 2;
  const View weight = is_synthesis_weight ? arguments.synthesis : arguments.weight;
  const float gain = is_synthesis_weight ? -1.0f : arguments.step_size.get_value(step, 0, 0, 0, 0);
  const int exponent = find_max_exponent(weight, step);
  const float scale = get_power_of_two(kScaledWeightExponent - exponent);

  float* packed = arguments.packed + block_index() / 2 * static_cast<long long>(kPackedWords);
  packed += is_synthesis_operand * kAnalysisWords;
  const int word_count = (is_synthesis_operand ? kSynthesisWords : kAnalysisWords) - 4;
#pragma unroll 4
  for (int word = thread_index(); word < word_count; word += kPackThreads) {
    const int operand = word / 64, g = word / 8 % 8, t = word / 2 % 4, half = word % 2;
    // In the analysis, lane t takes every fourth tap of a slice. See `gather_patches`.
    const int atom =
        is_synthesis_operand ? operand % kAtomSlices * 16 + 8 * half + 2 * t : operand / kTapSlices * 8 + g;
    const int tap = is_synthesis_operand ? operand / kAtomSlices * 8 + g : operand % kTapSlices * 16 + 8 * half + t;
    const float low = get_weight(weight, step, atom, tap);
    const float high = get_weight(weight, step, atom + is_synthesis_operand, tap + 4 * !is_synthesis_operand);
    store(packed + word, as_float(pack_halves(low * scale, high * scale)));
  }
  if (thread_index() < 4)
    store(packed + word_count + thread_index(), gain * get_power_of_two(exponent - kScaledWeightExponent));
}

}  // namespace lobcod
