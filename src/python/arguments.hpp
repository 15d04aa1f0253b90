// From a call's Python arguments to the library's.
#pragma once

#include "arrays.hpp"
#include "maskl/maskl.hpp"

namespace maskl::python {

struct Call {
  Inputs inputs{};
  RunOptions options{};
};

template <typename Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release released;
  return work();
}

/// (name, whether a plan depends on what it holds) for each keyword.
nb::list list_options();

/// `params` is a mapping or None. A 0-d host tensor is read now if the call runs on another device.
Params params_of(nb::handle params, Device device);

/// `options` holds the keywords that maskl.Options lists; None stands for the default.
Call call_of(const Tensor& q, const Tensor& k, const Tensor& v, nb::handle params, const nb::dict& options,
             std::uintptr_t stream);

}  // namespace maskl::python
