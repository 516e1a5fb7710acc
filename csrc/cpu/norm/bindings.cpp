// lobcod_ops._cpu.find_peaks. It trusts the tensors and the instruction set that lobcod_ops/nn/norm/cpu.py gives it.
#include "bindings.h"

#include <pybind11/stl.h>

#include <string>
#include <tuple>

#include "problem.h"

namespace py = pybind11;

namespace lobcod {
namespace {

using PlanFields = std::tuple<Index, Index, Index, IndexPair, IndexPair, IndexPair, IndexPair, Index, Index, IndexPair,
                              Index, IndexPair, Index, Index>;

void find_peaks(const PlanFields& plan, float min_norm, const std::array<std::uintptr_t, 4>& addresses,
                const std::string& instruction_set, Index threads) {
    const auto get_data = [&](int index) { return reinterpret_cast<float*>(addresses[index]); };
    const auto create_problem = [&](const auto&... fields) {
        return NormProblem{fields..., min_norm, get_data(0), get_data(1), get_data(2), get_data(3)};
    };
    FindPeaks* find = find_portable_peaks;
#ifdef __x86_64__
    if (instruction_set == "avx512") find = find_avx512_peaks;
    if (instruction_set == "avx2") find = find_avx2_peaks;
#endif
    find(std::apply(create_problem, plan), threads);
}

}  // namespace

void bind_norm(py::module_& module) { module.def("find_peaks", find_peaks, py::call_guard<py::gil_scoped_release>()); }

}  // namespace lobcod
