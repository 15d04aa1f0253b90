#include "analysis.hpp"

#include <nanobind/stl/string.h>

#include <string>
#include <vector>

#include "arguments.hpp"
#include "maskl/experimental_text.hpp"
#include "maskl/properties.hpp"

namespace maskl::python {
namespace {

nb::tuple properties(const Attention& attention, nb::handle params) {
  const MaskProperties known = properties_of(attention, params_of(params, Device::cpu()));
  return nb::make_tuple(known.looks_ahead, known.varies_by_sequence, known.reads_lengths,
                        known.window ? nb::cast(*known.window) : nb::none(), known.sink_keys);
}

std::string substituted(const std::string& text, const nb::dict& meanings, const nb::list& bound) {
  std::vector<experimental::Substitution> substitutions;
  for (const auto [name, expression] : meanings) {
    substitutions.push_back({nb::cast<std::string>(name), nb::cast<std::string>(expression)});
  }
  std::vector<std::string> names;
  for (const nb::handle name : bound) names.push_back(nb::cast<std::string>(name));
  return experimental::substituted(text, substitutions, names);
}

}  // namespace

void define_analysis(nb::module_& module) {
  module.def("properties", properties);
  module.def("substituted", substituted);
}

}  // namespace maskl::python
