// Groups: masks that keep a pair only if its query and its key have the same id, where ids may come in any order.
#pragma once

#include "compiler/schedule/order_form.hpp"

namespace maskl::schedule {

/// Whether the form's mask has groups. If so, this gives it their labels.
bool find_groups(OrderForm& form);

}  // namespace maskl::schedule
