// A whole step in one launch. A block takes one tile of needles through three phases, which hand each other a matrix
// of patches in shared memory. With phases left out, this is also a synthesis, an analysis or a bare epilogue.
#include "analysis.h"
#include "residual.h"
#include "synthesis.h"

namespace lobcod {

template <bool kExact>
KERNEL(kMaxThreads<kExact>) void step_kernel(BY_VALUE StepPlan plan, BY_VALUE Step step) {
  const Tile tile = tile_of_block(plan);
  const Shared patches = shared_words(plan.weight_words, plan.patch_words);
  // Each phase is set up when its turn comes, since the synthesis has no register to spare.
  if (plan.to_code) AnalysisPhase(plan, step, tile, patches).prepare();
  if (plan.from_code) synthesize<kExact>(plan, step, tile, patches);
  if (plan.through_signal) ResidualPhase(plan, step.to_signal, tile, patches).run<kExact>();
  if (plan.to_code) AnalysisPhase(plan, step, tile, patches).run<kExact>();
}

void launch_step(const StepPlan& plan, const Step& step, bool exact, uintptr_t stream) {
  if (exact) return launch<step_kernel<true>>(plan.grid, stream, plan, step);
  launch<step_kernel<false>>(plan.grid, stream, plan, step);
}

}  // namespace lobcod
