// The module lobcod_ops._cuda. It takes addresses on trust: only lobcod_ops/backends/cuda.py calls it.
#include <pybind11/pybind11.h>

#include <cstring>
#include <string_view>

#include "launches.h"

namespace py = pybind11;

namespace lobcod {
namespace {

// A plan is a struct of ints, which Python packs once.
template <class Plan>
Plan unpack(std::string_view bytes) {
  if (bytes.size() != sizeof(Plan)) throw py::value_error("the plan does not match this build of the CUDA kernels");
  Plan plan;
  std::memcpy(&plan, bytes.data(), sizeof(Plan));
  return plan;
}

// Reads a tuple field after field.
class Fields {
 public:
  explicit Fields(py::handle tuple) : tuple_(tuple.cast<py::tuple>()) {}

  template <class T>
  T next() {
    return tuple_[index_++].cast<T>();
  }

  float* address() { return reinterpret_cast<float*>(next<uintptr_t>()); }

  Term term() {
    Fields fields(next<py::tuple>());
    return {fields.address(), fields.next<float>()};
  }

  Broadcast broadcast() {
    Fields fields(next<py::tuple>());
    return {fields.address(),       fields.next<float>(),   fields.next<int64_t>(),
            fields.next<int64_t>(), fields.next<int64_t>(), fields.next<int64_t>()};
  }

 private:
  py::tuple tuple_;
  size_t index_ = 0;
};

Epilogue epilogue_of(py::handle tuple) {
  if (tuple.is_none()) return {};
  Fields f(tuple);
  return {f.address(),   f.next<float>(),       f.broadcast(), f.term(),   f.term(),
          f.broadcast(), Shrink{f.next<int>()}, f.address(),   f.address()};
}

void step(std::string_view plan, uintptr_t code, uintptr_t synthesis, py::handle to_signal, uintptr_t weight,
          py::handle to_code, bool exact, uintptr_t stream) {
  const Step arguments{reinterpret_cast<float*>(code), reinterpret_cast<float*>(synthesis),
                       reinterpret_cast<float*>(weight), epilogue_of(to_signal), epilogue_of(to_code)};
  launch_step(unpack<StepPlan>(plan), arguments, exact, stream);
}

void corr(std::string_view plan, const py::list& pairs, uintptr_t sums, bool accumulate, bool exact, uintptr_t stream) {
  if (pairs.size() > kMaxPairs) throw py::value_error("too many pairs for one launch");
  Corr arguments{{}, 0, reinterpret_cast<float*>(sums), accumulate};
  for (py::handle pair : pairs) {
    Fields fields(pair);
    arguments.pairs[arguments.count++] = {fields.address(), fields.address(), fields.next<float>()};
  }
  launch_corr(unpack<CorrPlan>(plan), arguments, exact, stream);
}

}  // namespace
}  // namespace lobcod

PYBIND11_MODULE(_cuda, module) {
  module.def("step", &lobcod::step);
  module.def("corr", &lobcod::corr);
  module.attr("MAX_PAIRS") = lobcod::kMaxPairs;
}
