#include "arguments.hpp"

#include <nanobind/stl/string_view.h>

#include <array>
#include <string>
#include <utility>

#include "maskl/experimental_options.hpp"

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
    if (PyFloat_Check(value.ptr())) return PyFloat_AsDouble(value.ptr());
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

/// An option's type decides what it accepts.
template <class Option>
void read(const Argument& given, Option& option) {
  if constexpr (requires { option.emplace(); }) {
    read(given, option.emplace());
  } else if constexpr (std::is_same_v<Option, Tensor>) {
    option = given.tensor();
  } else if constexpr (std::is_same_v<Option, Value>) {
    option = given.number_or_tensor();
  } else if constexpr (std::is_same_v<Option, Offset>) {
    option = given.offset();
  } else if constexpr (std::is_same_v<Option, bool>) {
    option = given.flag();
  } else if constexpr (std::is_floating_point_v<Option>) {
    option = given.scalar<Option>("a number");
  } else {
    option = given.scalar<Option>(sizeof(Option) == 8 ? "an int of at most 64 bits" : "an int");
  }
}

struct Keyword {
  std::string_view name;
  Setter set;
  bool is_planned = false;
};

#define MASKL_INPUT(name, is_planned) \
  Keyword{#name, [](Call& call, const Argument& given) { read(given, call.inputs.name); }, is_planned},
#define MASKL_RUN(name, flag) Keyword{#name, [](Call& call, const Argument& given) { read(given, call.options.name); }},
constexpr std::array keywords{MASKL_INPUT_OPTIONS(MASKL_INPUT) MASKL_RUN_FLAGS(MASKL_RUN) MASKL_RUN(threads, 0)};
#undef MASKL_INPUT
#undef MASKL_RUN

/// The package sets the others itself.
bool is_for_users(const Keyword& keyword) { return keyword.name != "for_backward" && keyword.name != "clear_unused"; }

Setter setter_of(std::string_view name) {
  for (const Keyword& keyword : keywords) {
    if (keyword.name == name && is_for_users(keyword)) return keyword.set;
  }
  std::string message = "unexpected keyword argument '" + std::string(name) + "'; the options are";
  for (const Keyword& keyword : keywords) {
    if (is_for_users(keyword)) message.append(" ").append(keyword.name);
  }
  throw nb::type_error(message.c_str());
}

}  // namespace

nb::list list_options() {
  nb::list listed;
  for (const Keyword& keyword : keywords) {
    if (is_for_users(keyword)) listed.append(nb::make_tuple(keyword.name, keyword.is_planned));
  }
  return listed;
}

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
