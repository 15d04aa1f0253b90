#include "recent_plans.hpp"

#include <algorithm>
#include <optional>
#include <string>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <variant>

#include "maskl/experimental_options.hpp"
#include "maskl/experimental_streams.hpp"

namespace maskl::python {
namespace {

constexpr std::size_t most_calls = 64;
constexpr std::size_t most_bytes = 1 << 20;  // of one plan

/// All that decides a call's plan, as bytes.
class Key {
 public:
  Key(const Attention& attention, const Call& call, nb::handle status) {
    const Inputs& inputs = call.inputs;
    bytes_.reserve(512);
    add_bits(&attention.source(), status.ptr(), call.options.stream);
    add_bits(inputs.q.device.kind, inputs.q.device.index);
    for (const Tensor* tensor : {&inputs.q, &inputs.k, &inputs.v}) add_type(*tensor);
    for (const Param& param : inputs.params) {
      const auto reads_it = [&](const Parameter& each) { return each.in_mask && each.type.name == param.name; };
      bytes_.append(param.name).push_back('\0');
      add(param.value, std::ranges::any_of(attention.parameters(), reads_it));
    }
#define MASKL_INPUT(name, is_planned) add(inputs.name, is_planned);
#define MASKL_RUN(name, flag) add_bits(call.options.name);
    MASKL_INPUT_OPTIONS(MASKL_INPUT)
    MASKL_RUN_FLAGS(MASKL_RUN)
#undef MASKL_INPUT
#undef MASKL_RUN
  }

  /// False if the plan also depends on what a tensor holds.
  bool is_whole() const { return is_whole_; }
  const std::string& bytes() const { return bytes_; }

 private:
  template <class... Numbers>
  void add_bits(Numbers... numbers) {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): some are addresses
    (bytes_.append(reinterpret_cast<const char*>(&numbers), sizeof(Numbers)), ...);
  }

  void add_type(const Tensor& tensor) {
    add_bits(tensor.dtype, tensor.rank);
    bytes_.append(reinterpret_cast<const char*>(tensor.shape.data()), tensor.rank * sizeof(tensor.shape[0]));
  }

  template <class Option>
  void add(const Option& option, bool is_planned) {
    if constexpr (std::is_same_v<Option, Tensor>) {
      is_whole_ &= !is_planned;
      add_type(option);
    } else if constexpr (requires { option.has_value(); }) {
      add_bits(option.has_value());
      if (option.has_value()) add(*option, is_planned);
    } else if constexpr (requires { option.held; }) {
      add_bits(static_cast<char>(option.held.index()));
      // A seed, or a number in the score, may differ at every call.
      if (is_planned || std::holds_alternative<Tensor>(option.held)) {
        std::visit([&](const auto& held) { this->add(held, is_planned); }, option.held);
      }
    } else if constexpr (!std::is_empty_v<Option>) {
      static_assert(std::is_arithmetic_v<Option>);
      add_bits(option);
    }
  }

  std::string bytes_;
  bool is_whole_ = true;
};

/// It keeps alive what its key has the addresses of.
struct Recent {
  Attention attention;
  nb::object status;
  bool is_tried = false;
  nb::object memory{};
  std::optional<Plan> plan{};
};

void try_planning(Recent& recent, const Call& call, const Caller& caller) {
  recent.is_tried = true;
  RunOptions options = call.options;
  const std::size_t bytes = without_gil([&] { return recent.attention.plan_bytes(call.inputs, options); });
  if (bytes > most_bytes) return;
  recent.memory = caller.allocate(caller.q, bytes + workspace_alignment);
  options.workspace = workspace_of(recent.memory, call.inputs.q.device);
  recent.plan = without_gil([&] { return recent.attention.plan(call.inputs, options); });
}

}  // namespace

std::shared_ptr<const Plan> recent_plan(const Attention& attention, const Call& call, const Caller& caller) {
  using Calls = std::unordered_map<std::string, std::shared_ptr<Recent>>;
  static auto& calls = *new Calls;

  const Key key(attention, call, caller.status);
  if (!key.is_whole()) return nullptr;
  const auto found = calls.find(key.bytes());
  if (found == calls.end()) {
    Calls forgotten;  // Dropping a tensor may let another thread in, so that comes last.
    if (calls.size() >= most_calls) forgotten.swap(calls);
    calls.emplace(key.bytes(), std::make_shared<Recent>(Recent{attention, nb::borrow(caller.status)}));
    return nullptr;
  }
  // A CUDA graph may outlive the plan.
  if (experimental::is_capturing(call.inputs.q.device, call.options.stream)) return nullptr;
  const std::shared_ptr<Recent> recent = found->second;
  if (!recent->is_tried) try_planning(*recent, call, caller);
  if (!recent->plan) return nullptr;
  return {recent, &*recent->plan};
}

}  // namespace maskl::python
