#include "arguments.hpp"

#include <nanobind/stl/string_view.h>

#include <array>
#include <string>
#include <utility>

namespace maskl::python {
namespace {

struct Argument {
  std::string_view name;
  nb::handle value;
  Device device;

  [[noreturn]] void refuse(const char* wanted) const {
    throw Error(ErrorCode::argument, std::string(name) + " must be " + wanted + ", not " + nb::repr(value).c_str());
  }

  template <typename T>
  T scalar(const char* wanted) const {
    T result{};
    if (!nb::try_cast(value, result)) refuse(wanted);
    return result;
  }

  std::int64_t integer() const { return scalar<std::int64_t>("an int of at most 64 bits"); }
  float real() const { return static_cast<float>(scalar<double>("a number")); }
  bool flag() const { return scalar<bool>("True or False"); }
  Tensor tensor() const { return tensor_of(value, name); }

  Value number_or_tensor() const {
    if (PyBool_Check(value.ptr())) return flag();
    if (PyLong_Check(value.ptr())) return integer();
    if (PyFloat_Check(value.ptr())) return real();
    if (nb::hasattr(value, "__dlpack__")) {
      const Tensor held = tensor();
      if (held.rank > 0 || held.device == device || held.device != Device::cpu()) return held;
    } else if (!nb::hasattr(value, "item")) {
      refuse("a number, a torch tensor or a NumPy array");
    }
    const nb::object number = value.attr("item")();
    if (!PyLong_Check(number.ptr()) && !PyFloat_Check(number.ptr())) refuse("a bool, an int or a float");
    return Argument{name, number, device}.number_or_tensor();
  }

  Offset offset() const {
    constexpr const char* wanted = "an int, an integer tensor or \"end\"";
    if (PyUnicode_Check(value.ptr())) {
      if (scalar<std::string_view>(wanted) != "end") refuse(wanted);
      return align_end;
    }
    const Value given = number_or_tensor();
    if (const auto* position = std::get_if<std::int64_t>(&given.held)) return *position;
    if (const auto* positions = std::get_if<Tensor>(&given.held)) return *positions;
    refuse(wanted);
  }
};

using Setter = void (*)(Call&, const Argument&);

template <auto field, auto read>
void set_input(Call& call, const Argument& argument) {
  call.inputs.*field = (argument.*read)();
}

constexpr auto setters = std::to_array<std::pair<std::string_view, Setter>>({
    {"scale", set_input<&Inputs::scale, &Argument::real>},
    {"q_offset", set_input<&Inputs::q_offset, &Argument::offset>},
    {"kv_offset", set_input<&Inputs::kv_offset, &Argument::offset>},
    {"cu_seqlens_q", set_input<&Inputs::cu_seqlens_q, &Argument::tensor>},
    {"cu_seqlens_kv", set_input<&Inputs::cu_seqlens_kv, &Argument::tensor>},
    {"q_lens", set_input<&Inputs::q_lens, &Argument::tensor>},
    {"kv_lens", set_input<&Inputs::kv_lens, &Argument::tensor>},
    {"max_q_len", set_input<&Inputs::max_q_len, &Argument::integer>},
    {"max_kv_len", set_input<&Inputs::max_kv_len, &Argument::integer>},
    {"page_table", set_input<&Inputs::page_table, &Argument::tensor>},
    {"k_scale", set_input<&Inputs::k_scale, &Argument::number_or_tensor>},
    {"v_scale", set_input<&Inputs::v_scale, &Argument::number_or_tensor>},
    {"sinks", set_input<&Inputs::sinks, &Argument::tensor>},
    {"dropout", set_input<&Inputs::dropout, &Argument::real>},
    {"seed", set_input<&Inputs::seed, &Argument::number_or_tensor>},
    {"deterministic", [](Call& call, const Argument& given) { call.options.deterministic = given.flag(); }},
    {"check_reads", [](Call& call, const Argument& given) { call.options.check_reads = given.flag(); }},
    {"batch_invariant", [](Call& call, const Argument& given) { call.options.batch_invariant = given.flag(); }},
    {"threads", [](Call& call, const Argument& given) { call.options.threads = given.scalar<int>("an int"); }},
});

Setter setter_of(std::string_view name) {
  for (const auto& [known, setter] : setters) {
    if (known == name) return setter;
  }
  std::string message = "unexpected keyword argument '" + std::string(name) + "'; the options are";
  for (const auto& entry : setters) message.append(" ").append(entry.first);
  throw nb::type_error(message.c_str());
}

}  // namespace

Params params_of(nb::handle params, Device device) {
  if (params.is_none()) return {};
  const bool is_dict = PyDict_Check(params.ptr());
  if (!is_dict && !nb::hasattr(params, "keys")) Argument{"params", params, device}.refuse("a dict");
  const nb::dict named = is_dict ? nb::borrow<nb::dict>(params) : nb::steal<nb::dict>(PyDict_New());
  if (!is_dict && PyDict_Update(named.ptr(), params.ptr()) != 0) throw nb::python_error();

  Params result;
  result.reserve(named.size());
  for (const auto [key, value] : named) {
    const auto name = Argument{"a parameter's name", key, device}.scalar<std::string_view>("a str");
    result.push_back({std::string(name), Argument{name, value, device}.number_or_tensor()});
  }
  return result;
}

Call call_of(const Tensor& q, const Tensor& k, const Tensor& v, nb::handle params, const nb::dict& options,
             std::uintptr_t stream) {
  Call call{.inputs = {.q = q, .k = k, .v = v, .params = params_of(params, q.device)},
            .options = {.stream = reinterpret_cast<Stream>(stream)}};
  for (const auto [key, value] : options) {
    const auto name = nb::cast<std::string_view>(key);
    const Setter set = setter_of(name);
    if (!value.is_none()) set(call, {name, value, q.device});
  }
  return call;
}

}  // namespace maskl::python
