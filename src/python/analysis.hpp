#pragma once

#include <nanobind/nanobind.h>

namespace maskl::python {

/// Adds what can be asked of a text, and done to it, without running it.
void define_analysis(nanobind::module_& module);

}  // namespace maskl::python
