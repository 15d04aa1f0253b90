#include "api/variant.hpp"

#include <algorithm>

#include "cache/cache.hpp"
#include "core/fail.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "ir/print.hpp"

namespace maskl::api {
namespace {

/// A value's type, without a name.
ParamType type_of(const Value& value) {
  if (const auto* tensor = std::get_if<Tensor>(&value.held)) {
    return {.dtype = tensor->dtype, .rank = tensor->rank, .is_tensor = true};
  }
  if (std::holds_alternative<bool>(value.held)) return {.dtype = DType::boolean};
  return {.dtype = std::holds_alternative<float>(value.held) ? DType::f32 : DType::i64};
}

bool has_type(const Value& value, const ParamType& type) {
  const ParamType own = type_of(value);
  return own.dtype == type.dtype && own.rank == type.rank && own.is_tensor == type.is_tensor;
}

/// Covers everything of the program that a plan's contents depend on.
std::string digest_of_mask(const passes::Optimised& program) {
  cache::Key key;
  const auto add = [&](const std::string& label, ir::Id value) { key.add(label, ir::print(program.graph, value)); };
  for (const auto& [type, in_mask, in_score] : program.graph.parameters()) {
    if (in_mask) key.add(type.name, fmt::format("{} {} {}", name_of(type.dtype), type.rank, type.is_tensor));
  }
  add("mask", program.mask.value);
  for (const passes::CountTable& table : program.mask.counts) add("count", table.count);
  for (const passes::TokenTable& table : program.mask.tokens) add(table.narrow ? "narrow token" : "token", table.value);
  for (const passes::Summary& summary : program.bounds.summaries) add("summary", summary.value);
  return key.digest();
}

}  // namespace

ParamType type_of(const Param& param) {
  ParamType type = type_of(param.value);
  type.name = param.name;
  return type;
}

Variant::Variant(const lang::Parsed& parsed, Signature tensors, std::span<const ParamType> types, Need need)
    : tensors_(std::move(tensors)) {
  if (need == Need::Mask) {
    parsed.lower(types, lang::Purpose::MaskOnly);  // For its errors.
    // The score stays in, because part of it may move into the mask.
    lowered_ = parsed.lower(types, lang::Purpose::Inspect);
    can_run_ = parameters().size() == types.size();
  }
  if (can_run_) lowered_ = parsed.lower(types, lang::Purpose::Call);
}

bool Variant::bind(const Params& params, Need need, Arguments& arguments) const {
  if (need == Need::MaskAndScore && !can_run_) return false;
  std::size_t bound = 0;
  for (std::size_t i = 0; i < parameters().size(); ++i) {
    const Parameter& parameter = parameters()[i];
    const auto given = std::ranges::find(params, parameter.type.name, &Param::name);
    if (given == params.end()) {
      if (parameter.in_mask || need == Need::MaskAndScore) return false;
      arguments[i] = nullptr;
    } else {
      if (!has_type(given->value, parameter.type)) return false;
      arguments[i] = &given->value;
      ++bound;
    }
  }
  return bound == params.size();
}

const Variant::Compiled& Variant::compiled() const {
  return compiled_.get([&] {
    Signature signature = tensors_;
    for (const Parameter& parameter : parameters()) signature.params.push_back(parameter.type);
    passes::Optimised optimised = passes::optimise(program());
    auto compiled = std::make_unique<Compiled>(Compiled{digest_of_mask(optimised), nullptr});
    compiled->kernels = signature.device == Device::cpu() ? cpu::make_kernels(optimised, signature)
                                                          : cuda::make_kernels(std::move(optimised), signature);
    return compiled;
  });
}

const runtime::BlockMasker& Variant::block_masker() const {
  return block_masker_.get([&] {
    ir::Program mask = program();
    mask.score = mask.graph.var(ir::Var::Score);
    if (tensors_.device == Device::cpu()) return cpu::make_block_masker(mask);
    return cuda::make_block_masker(passes::optimise(mask), tensors_.device);
  });
}

const Variant* Variants::search(const Signature& tensors, const Params& params, Need need, Arguments& arguments) const {
  for (const Link* link = first_.load(std::memory_order_acquire); link != nullptr; link = link->next) {
    if (link->variant.tensors() == tensors && link->variant.bind(params, need, arguments)) return &link->variant;
  }
  return nullptr;
}

const Variant& Variants::find(const Signature& tensors, const Params& params, Need need, Arguments& arguments) const {
  if (const Variant* known = search(tensors, params, need, arguments)) return *known;

  // Only lowering happens under this lock. Each variant compiles under its own.
  const std::lock_guard lock(adding_);
  if (const Variant* known = search(tensors, params, need, arguments)) return *known;
  std::vector<ParamType> types;
  for (const Param& param : params) types.push_back(type_of(param));
  std::unique_ptr<Link> link(new Link{Variant(parsed_, tensors, types, need), first_.load()});
  if (link->variant.parameters().size() > max_parameters || !link->variant.bind(params, need, arguments)) {
    fail(ErrorCode::internal, "the lowered program's parameters are not those that were bound");
  }
  const Link* added = links_.emplace_back(std::move(link)).get();
  first_.store(added, std::memory_order_release);
  return added->variant;
}

}  // namespace maskl::api
