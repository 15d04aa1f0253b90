// Plans for small calls that repeat, whose planning would otherwise be half of their time on the host.
#pragma once

#include <memory>

#include "arguments.hpp"

namespace maskl::python {

/// What a kept plan needs from the call's Python arguments.
struct Caller {
  nb::handle q;
  nb::handle status;
  nb::handle allocate;
};

/// Null unless the call has been seen before. Only a plan that shapes and numbers decide is kept, so none goes stale.
/// The GIL must be held for this, and when the result is dropped.
std::shared_ptr<const Plan> recent_plan(const Attention& attention, const Call& call, const Caller& caller);

}  // namespace maskl::python
