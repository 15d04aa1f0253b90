#include "api/variant.hpp"

#include <algorithm>

#include "api/backends.hpp"
#include "compiler/ir/print.hpp"
#include "core/fail.hpp"
#include "runtime/arguments/layout.hpp"
#include "runtime/cache/cache.hpp"

namespace maskl::api {
namespace {

/// A value's type, without a name.
ParamType type_of(const Value& value) {
  if (const auto* tensor = std::get_if<Tensor>(&value.held)) {
    ParamType type{.dtype = tensor->dtype, .rank = tensor->rank, .is_tensor = true};
    const bool has_rows = tensor->rank > 0 && tensor->rank <= Tensor::max_rank && tensor->shape[tensor->rank - 1] >= 0;
    if (has_rows) type.row_length = tensor->shape[tensor->rank - 1];
    return type;
  }
  if (std::holds_alternative<bool>(value.held)) return {.dtype = DType::boolean};
  return {.dtype = std::holds_alternative<double>(value.held) ? DType::f32 : DType::i64};
}

bool has_type(const Value& value, const ParamType& type) {
  const ParamType own = type_of(value);
  return own.dtype == type.dtype && own.rank == type.rank && own.is_tensor == type.is_tensor &&
         (!type.row_length || own.row_length == type.row_length);
}

/// A binding of the given type, for finding a variant before there is a call.
Param placeholder_of(const ParamType& type) {
  if (type.is_tensor || type.rank != 0) {
    Tensor tensor{.dtype = type.dtype, .rank = type.rank};
    tensor.shape.fill(type.row_length.value_or(-1));
    return {type.name, tensor};
  }
  if (type.dtype == DType::boolean) return {type.name, false};
  if (type.dtype == DType::f32) return {type.name, 0.0F};
  if (type.dtype == DType::i64) return {type.name, 0};
  fail(ErrorCode::binding, "the host scalar '{}' must be bool, i64 or f32; got {}", type.name, name_of(type.dtype));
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

void check_trainable(const runtime::KernelKey& key) {
  if (!key.paged && key.kv_dtype == key.dtype) return;
  fail(ErrorCode::unsupported, "{} keys and values are for inference, and have no backward",
       key.paged ? "paged" : name_of(key.kv_dtype));
}

Variant::Variant(const lang::Parsed& parsed, runtime::KernelKey key, std::span<const ParamType> types, Need need,
                 const Bundled* bundled)
    : key_(std::move(key)), bundled_(bundled) {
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

Signature Variant::signature(const runtime::KernelKey& key) const {
  std::vector<ParamType> types;
  for (const Parameter& parameter : parameters()) types.push_back(parameter.type);
  return runtime::signature_for(key, std::move(types));
}

runtime::KernelKey Variant::backward_key(const passes::ParameterSet& wanted) const {
  check_trainable(key_);
  runtime::KernelKey backward = key_;
  backward.backward = true;
  for (std::size_t i = 0; i < parameters().size(); ++i) {
    if (wanted[i]) backward.d_params.push_back(parameters()[i].type.name);
  }
  return backward;
}

ir::Program Variant::without_score() const {
  ir::Program mask = program();
  mask.score = mask.graph.var(ir::Var::Score);
  return mask;
}

std::unique_ptr<runtime::Kernels> Variant::make_kernels(passes::Optimised optimised,
                                                        const runtime::KernelKey& key) const {
  if (bundled_ != nullptr) bundled_->check_kernels(optimised, key, signature(key));
  return backend_of(key.device).make_kernels(std::move(optimised), key);
}

const Variant::Compiled& Variant::compiled() const {
  return compiled_.get([&] {
    passes::Optimised optimised = passes::optimise(program());
    auto compiled = std::make_unique<Compiled>(Compiled{digest_of_mask(optimised), nullptr});
    compiled->kernels = make_kernels(std::move(optimised), key_);
    return compiled;
  });
}

const runtime::Kernels& Variant::backward_kernels(const passes::ParameterSet& wanted) const {
  const std::lock_guard lock(finding_backward_);
  std::unique_ptr<runtime::Kernels>& kernels = backward_kernels_[wanted];
  if (kernels) return *kernels;
  const runtime::KernelKey key = backward_key(wanted);
  kernels = make_kernels(passes::optimise(program(), {.backward = wanted}), key);
  return *kernels;
}

void Variant::check_plans_backward() const {
  check_trainable(key_);
  if (bundled_ == nullptr || plans_backward_) return;
  const runtime::KernelKey key = backward_key({});
  bundled_->check_kernels(passes::optimise(program()), key, signature(key));
  plans_backward_ = true;
}

const runtime::BlockMasker& Variant::block_masker() const {
  return block_masker_.get([&] {
    const ir::Program mask = without_score();
    if (bundled_ != nullptr) bundled_->check_block_masker(mask, signature(key_));
    return backend_of(key_.device).make_block_masker(mask, key_.device);
  });
}

const runtime::ReadCheck& Variant::mask_reads() const {
  return mask_reads_.get([&] {
    return std::make_unique<runtime::ReadCheck>(program().graph, program().mask, std::nullopt, backend_of(key_.device),
                                                key_.device);
  });
}

const runtime::AlignmentCheck& Variant::alignment(Need need) const {
  return alignments_[static_cast<std::size_t>(need)].get([&] {
    const std::array roots{program().mask, need == Need::Mask ? program().mask : program().score};
    return std::make_unique<runtime::AlignmentCheck>(program().graph, roots);
  });
}

const Variant* Variants::search(const runtime::KernelKey& key, const Params& params, Need need,
                                Arguments& arguments) const {
  for (const Link* link = first_.load(std::memory_order_acquire); link != nullptr; link = link->next) {
    if (link->variant.key() == key && link->variant.bind(params, need, arguments)) return &link->variant;
  }
  return nullptr;
}

const Variant& Variants::find(const runtime::KernelKey& key, const Params& params, Need need,
                              Arguments& arguments) const {
  if (const Variant* known = search(key, params, need, arguments)) return *known;

  // Only lowering happens under this lock. Each variant compiles under its own.
  const std::lock_guard lock(adding_);
  if (const Variant* known = search(key, params, need, arguments)) return *known;
  std::vector<ParamType> types;
  for (const Param& param : params) types.push_back(type_of(param));
  if (bundled_ && need == Need::Mask) types = bundled_->completed(key, std::move(types));
  const Bundled* bundled = bundled_ ? &*bundled_ : nullptr;
  std::unique_ptr<Link> link(new Link{Variant(parsed_, key, types, need, bundled), first_.load()});
  if (link->variant.parameters().size() > ir::max_parameters || !link->variant.bind(params, need, arguments)) {
    fail(ErrorCode::internal, "the lowered program's parameters are not those that were bound");
  }
  const Link* added = links_.emplace_back(std::move(link)).get();
  first_.store(added, std::memory_order_release);
  return added->variant;
}

const Variant& Variants::find(const Signature& signature) const {
  Params params;
  for (const ParamType& type : signature.params) params.push_back(placeholder_of(type));
  Arguments unused;
  return find(runtime::key_of(signature), params, Need::MaskAndScore, unused);
}

}  // namespace maskl::api
