// lobcod_ops._cpu.Pursuit. It trusts the tensors and the instruction set that lobcod_ops/solvers/lobcod.py gives it.
#include "bindings.h"

#include <pybind11/stl.h>

#include <map>
#include <string>

#include "../geometry_fields.h"
#include "pursuit.h"

namespace py = pybind11;

namespace lobcod {
namespace {

// Becomes a pointer of any type.
struct Address {
    std::uintptr_t value;

    template <class T>
    operator T*() const {
        return reinterpret_cast<T*>(value);
    }
};

std::unique_ptr<Pursuit> make_pursuit(const GeometryFields& fields, const py::dict& tensors, bool nonnegative,
                                      bool is_warm, double tolerance, Index most_sweeps,
                                      const std::string& instruction_set, Index threads) {
    const std::map<std::string, MakePursuit*> builds = {
#ifdef __x86_64__
        {"avx512", make_avx512_pursuit},
        {"avx2", make_avx2_pursuit},
#endif
        {"portable", make_portable_pursuit},
        {"emulated512", make_emulated512_pursuit}};
    const auto at = [&](const char* name) {
        const py::object tensor = tensors[name];
        return Address{tensor.is_none() ? 0 : tensor.attr("data_ptr")().cast<std::uintptr_t>()};
    };
    const Problem problem{geometry_of(fields), at("x"),     at("weight"), at("importance"), at("lam"),
                          at("slack"),         at("floor"), nonnegative,  tolerance,        most_sweeps};
    const Answer answer{at("code"), is_warm, at("objective"), at("bound"), at("iterations")};
    return builds.at(instruction_set)(problem, answer, threads);
}

}  // namespace

void bind_solver(py::module_& module) {
    py::class_<Pursuit>(module, "Pursuit", py::module_local())
        .def(py::init(&make_pursuit), py::keep_alive<1, 3>())
        .def("run", &Pursuit::run, py::call_guard<py::gil_scoped_release>());
}

}  // namespace lobcod
