// An Attention is lowered and compiled once for each KernelKey and each set of parameter types that it meets.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "api/bundle/bundled.hpp"
#include "compiler/lang/lang.hpp"
#include "compiler/passes/pipeline.hpp"
#include "core/lazy.hpp"
#include "runtime/alignment_check.hpp"
#include "runtime/arguments/layout.hpp"
#include "runtime/backend.hpp"
#include "runtime/host_checks.hpp"

namespace maskl::api {

/// One for each of a variant's parameters; null for a parameter of the score that was left unbound.
using Arguments = std::array<const Value*, ir::max_parameters>;

/// Which parameters must be bound. Planning may leave out the score's.
enum class Need : std::uint8_t { Mask, MaskAndScore };

ParamType type_of(const Param& param);

/// The parameters whose gradients are wanted, from a list of names or of things that have one.
template <class Wanted, class NameOf = std::identity>
passes::ParameterSet differentiable_set(const std::vector<Parameter>& parameters, const std::vector<Wanted>& wanted,
                                        NameOf name_of = {}) {
  passes::ParameterSet set;
  for (const Wanted& one : wanted) set.set(runtime::differentiable_index(parameters, std::invoke(name_of, one)));
  return set;
}

/// Fails for tensors that have no backward.
void check_trainable(const runtime::KernelKey& key);

class Variant {
 public:
  /// `key` is for forward. `bundled` is null unless a bundle was loaded.
  Variant(const lang::Parsed& parsed, runtime::KernelKey key, std::span<const ParamType> types, Need need,
          const Bundled* bundled);

  const runtime::KernelKey& key() const { return key_; }
  /// The same with backward, for the gradients of those parameters. Fails for tensors that have no backward.
  runtime::KernelKey backward_key(const passes::ParameterSet& wanted) const;
  /// One of those keys with the parameters' types, as a bundle lists it.
  Signature signature(const runtime::KernelKey& key) const;
  const ir::Program& program() const { return lowered_.program; }
  /// What a block mask is made from.
  ir::Program without_score() const;
  const std::vector<Parameter>& parameters() const { return program().graph.parameters(); }
  const std::vector<lang::BareIndex>& bare_indices() const { return lowered_.bare_indices; }

  /// Whether this variant serves those bindings. If so, it fills `arguments`. It does not allocate.
  bool bind(const Params& params, Need need, Arguments& arguments) const;

  const runtime::Kernels& kernels() const { return *compiled().kernels; }
  const runtime::Kernels& backward_kernels(const passes::ParameterSet& wanted) const;
  /// Fails unless kernels() can make a plan for backward.
  void check_plans_backward() const;
  bool is_prepared() const { return compiled_.is_made() && kernels().is_prepared(); }
  /// Equal for two variants when their optimised masks are, whatever their scores.
  const std::string& mask_digest() const { return compiled().mask_digest; }
  const runtime::BlockMasker& block_masker() const;
  /// For block masks, which the host waits for. Kernels check their own reads.
  const runtime::ReadCheck& mask_reads() const;
  const runtime::AlignmentCheck& alignment(Need need) const;

 private:
  struct Compiled {
    std::string mask_digest;
    std::unique_ptr<runtime::Kernels> kernels;
  };
  const Compiled& compiled() const;
  std::unique_ptr<runtime::Kernels> make_kernels(passes::Optimised optimised, const runtime::KernelKey& key) const;

  runtime::KernelKey key_;
  const Bundled* bundled_;
  lang::Lowered lowered_;
  /// False when the types of some of the score's parameters are guesses.
  bool can_run_ = true;
  Lazy<Compiled> compiled_;
  Lazy<runtime::BlockMasker> block_masker_;
  Lazy<runtime::ReadCheck> mask_reads_;
  std::array<Lazy<runtime::AlignmentCheck>, 2> alignments_;  ///< By Need.
  mutable std::atomic<bool> plans_backward_{false};
  mutable Mutex finding_backward_;
  mutable std::unordered_map<passes::ParameterSet, std::unique_ptr<runtime::Kernels>> backward_kernels_;
};

/// A list that only grows, so that finding a variant takes no lock.
class Variants {
 public:
  Variants(const Source& source, std::optional<Bundled> bundled) : parsed_(source), bundled_(std::move(bundled)) {}

  const lang::Parsed& parsed() const { return parsed_; }
  /// The variant for those bindings, made if need be. It fills `arguments`.
  const Variant& find(const runtime::KernelKey& key, const Params& params, Need need, Arguments& arguments) const;
  /// The same before there is a call.
  const Variant& find(const Signature& signature) const;

 private:
  struct Link {
    Variant variant;
    const Link* next;
  };
  const Variant* search(const runtime::KernelKey& key, const Params& params, Need need, Arguments& arguments) const;

  lang::Parsed parsed_;
  std::optional<Bundled> bundled_;
  mutable std::atomic<const Link*> first_{nullptr};
  mutable Mutex adding_;
  mutable std::vector<std::unique_ptr<Link>> links_;
};

}  // namespace maskl::api
