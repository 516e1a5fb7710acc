// The module lobcod_ops._cpu. It trusts the tensors that lobcod_ops/backends/cpu.py gives it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <string>
#include <tuple>

#include "counters.h"
#include "geometry_fields.h"
#include "layer.h"
#include "norm/bindings.h"
#include "solver/bindings.h"

namespace py = pybind11;

namespace lobcod {

// The memory of a torch tensor, or null for None.
struct Dense {
    float* data;
};

}  // namespace lobcod

// Tensors are read through their Python methods, so that the build needs no torch headers.
namespace pybind11::detail {

inline object call_method(handle owner, handle name) {
    if (PyObject* result = PyObject_CallMethodNoArgs(owner.ptr(), name.ptr())) return reinterpret_steal<object>(result);
    throw error_already_set();
}

inline float* data_of(handle tensor) {
    static const handle data_ptr = PyUnicode_InternFromString("data_ptr");
    return tensor.is_none() ? nullptr : static_cast<float*>(PyLong_AsVoidPtr(call_method(tensor, data_ptr).ptr()));
}

template <>
struct type_caster<lobcod::Dense> {
    PYBIND11_TYPE_CASTER(lobcod::Dense, const_name("Tensor | None"));

    bool load(handle tensor, bool) { return value = {data_of(tensor)}, true; }
};

template <>
struct type_caster<lobcod::Strided> {
    PYBIND11_TYPE_CASTER(lobcod::Strided, const_name("Tensor | None"));

    bool load(handle tensor, bool) {
        static const handle size = PyUnicode_InternFromString("size"), stride = PyUnicode_InternFromString("stride");
        value = {data_of(tensor), {}};
        if (tensor.is_none()) return true;
        const tuple sizes = call_method(tensor, size), strides = call_method(tensor, stride);
        for (std::size_t axis = 0; axis < std::min(sizes.size(), value.strides.size()); ++axis)
            if (PyLong_AsLongLong(sizes[axis].ptr()) > 1) value.strides[axis] = PyLong_AsLongLong(strides[axis].ptr());
        return true;
    }
};

}  // namespace pybind11::detail

namespace lobcod {
namespace {

using EpilogueFields = std::tuple<Dense, float, Dense, float, Dense, float, Dense, int, Strided, Dense, Dense, Index>;

Epilogue epilogue(const EpilogueFields& fields) {
    const auto& [out, gain, step_size, factor0, term0, factor1, term1, finish, operand, gate, grads, samples] = fields;
    return {out.data,
            step_size.data ? gain * *step_size.data : gain,
            {{{factor0, term0.data}, {factor1, term1.data}}},
            Finish(finish),
            operand,
            gate.data,
            grads.data,
            samples};
}

// A weight, with the layer and the tensor that it points into.
struct HeldWeight {
    py::object layer, values;
    std::unique_ptr<Weight> weight;
};

HeldWeight hold_weight(const py::object& layer, const py::object& values) {
    return {layer, values, layer.cast<const Layer&>().weight(values.cast<Dense>().data)};
}

// The builds that this processor can run, fastest first.
std::vector<std::pair<std::string, MakeLayer*>> builds() {
    std::vector<std::pair<std::string, MakeLayer*>> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw"))
        found.emplace_back("avx512", make_avx512_layer);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.emplace_back("avx2", make_avx2_layer);
#endif
    found.emplace_back("portable", make_portable_layer);
    found.emplace_back("emulated512", make_emulated512_layer);
    return found;
}

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const auto& build : builds()) names.push_back(build.first);
    return names;
}

std::unique_ptr<Layer> make_layer(const GeometryFields& fields, const std::string& instruction_set, Index threads,
                                  int policy) {
    for (const auto& [name, make] : builds())
        if (name == instruction_set) return make(geometry_of(fields), threads, Policy(policy));
    throw py::value_error("this processor cannot run " + instruction_set);
}

// By (primitive, counter name).
std::map<std::pair<std::string, std::string>, Index> get_counters() {
    constexpr const char* kPrimitiveNames[] = {"analysis", "synthesis", "correlation"};
    std::map<std::pair<std::string, std::string>, Index> values;
    for (int primitive = 0; primitive < kPrimitiveCount; ++primitive)
        for (int counter = 0; counter < kCounterCount; ++counter)
            values[{kPrimitiveNames[primitive], kCounterNames[counter]}] = counters[primitive][counter];
    return values;
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
    const py::call_guard<py::gil_scoped_release> without_gil;

    module.def("instruction_sets", instruction_sets);
    module.def("get_counters", get_counters);
    bind_solver(module);
    bind_norm(module);
    py::class_<HeldWeight>(module, "Weight", py::module_local());
    py::class_<Correlation>(module, "Correlation", py::module_local())
        .def(
            "add",
            [](Correlation& self, Dense signal, Dense code, float gain) { self.add(signal.data, code.data, gain); },
            without_gil)
        .def("total", [](Correlation& self, Dense out) { self.total(out.data); }, without_gil);
    py::class_<Layer>(module, "Layer", py::module_local())
        .def(py::init(&make_layer))
        .def("weight", hold_weight)
        .def("correlation", &Layer::correlation, py::keep_alive<0, 1>())
        .def(
            "analysis",
            [](const Layer& self, Dense signal, HeldWeight& held, const EpilogueFields& to_code) {
                self.analysis(signal.data, *held.weight, epilogue(to_code));
            },
            without_gil)
        .def(
            "synthesis",
            [](const Layer& self, Dense code, HeldWeight& held, const EpilogueFields& to_signal) {
                self.synthesis(code.data, *held.weight, epilogue(to_signal));
            },
            without_gil)
        .def(
            "step",
            [](const Layer& self, Dense code, HeldWeight& synthesis, const EpilogueFields& to_residual,
               HeldWeight& analysis, const EpilogueFields& to_code) {
                self.step(code.data, *synthesis.weight, epilogue(to_residual), *analysis.weight, epilogue(to_code));
            },
            without_gil)
        .def(
            "pointwise",
            [](const Layer& self, std::array<Index, 4> shape, const EpilogueFields& fields) {
                self.pointwise({shape[0], shape[2], shape[3]}, shape[1], epilogue(fields));
            },
            without_gil);
}

}  // namespace lobcod
