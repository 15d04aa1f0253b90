#include "gradients.hpp"

#include <cmath>

namespace masklc {

Gradients::Gradients(const Call& call, const Array& d_out, bool token_major)
    : options_(call.problem.options), token_major_(token_major), d_out_(d_out, call.device) {
  const Sizes& sizes = call.problem.sizes;
  for (const auto& [name, shape] : {std::pair{"dq", sizes.q()}, {"dk", sizes.k()}, {"dv", sizes.v()}}) {
    written_.emplace_back(name, Resident({call.dtype, token_major ? tokens_first(shape) : shape}, call.device));
  }
  for (const std::string& name : options_.d_params) {
    const Binding* binding = call.problem.program.find(name);
    const Array* array = binding != nullptr ? std::get_if<Array>(&binding->value) : nullptr;
    const Shape shape = array != nullptr ? array->shape() : Shape();
    // A gradient that is coarser than q would miss the bound that --verify takes from q.
    const bool is_like_q = array != nullptr && array->dtype() == call.dtype;
    written_.emplace_back("d_" + name, Resident({is_like_q ? call.dtype : maskl::DType::f32, shape}, call.device));
  }
}

maskl::Gradients Gradients::views(const std::function<maskl::Tensor(const Resident&)>& view_of) const {
  const auto rows = [&](const Resident& resident) {
    return token_major_ ? heads_first(view_of(resident)) : view_of(resident);
  };
  maskl::Gradients result{.d_out = rows(d_out_)};
  auto next = written_.begin();
  for (maskl::Tensor* tensor : {&result.dq, &result.dk, &result.dv}) *tensor = rows(next++->second);
  for (const std::string& name : options_.d_params) result.d_params.push_back({name, view_of(next++->second)});
  return result;
}

maskl::Gradients Gradients::on_device() const { return views(&Resident::view); }

maskl::Gradients Gradients::on_host() const {
  return views([](const Resident& resident) { return resident.fetch().view(); });
}

void Gradients::summarise(Report& report) const {
  std::string norms;
  for (const auto& [name, resident] : written_) {
    const Array& array = resident.fetch();
    double squares = 0;
    for (std::int64_t i = 0; i < array.elements(); ++i) squares += std::pow(array.get(i), 2);
    norms += fmt::format("{}|{}| = {:.4g}", norms.empty() ? "" : ", ", name, std::sqrt(squares));
    report.set("gradient_norms/" + name, std::sqrt(squares));
  }
  report.line("gradients", "{}", norms);
}

}  // namespace masklc
