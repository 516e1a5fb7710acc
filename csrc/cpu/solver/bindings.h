#pragma once

#include <pybind11/pybind11.h>

namespace lobcod {

void bind_solver(pybind11::module_& module);

}  // namespace lobcod
