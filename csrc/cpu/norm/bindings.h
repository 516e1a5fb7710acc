#pragma once

#include <pybind11/pybind11.h>

namespace lobcod {

void bind_norm(pybind11::module_& module);

}  // namespace lobcod
