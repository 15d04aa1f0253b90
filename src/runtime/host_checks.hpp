// Faults that the host finds at once, in tensors that it can read. Each check fails with the first that it finds.
#pragma once

#include <cstdint>
#include <optional>

#include "compiler/ir/interpreter.hpp"
#include "core/lazy.hpp"
#include "runtime/backend.hpp"
#include "runtime/read_search.hpp"

namespace maskl::runtime {

void check_lengths(const Problem& problem);

/// Of the lengths, the offsets and the mask's tensors.
std::uint64_t fingerprint_of(const ir::Graph& graph, const Problem& problem);

/// The reads of a mask, or of a score at the pairs that the mask keeps.
class ReadCheck {
 public:
  /// It refers to the graph. The search runs on `device`.
  ReadCheck(const ir::Graph& graph, ir::Id mask, std::optional<ir::Id> score, const Backend& backend, Device device);

  void prepare() const;
  bool is_prepared() const { return !search_.has_suspects() || masker_.is_made(); }

  bool is_needed(const Problem& problem) const { return !rows_.empty() || search_.need_for(problem); }
  /// `on_host` is the same call with tensors that the host can read, and lengths that have been checked.
  void check(const Problem& problem, const Problem& on_host, const Queue& queue) const;

 private:
  const BlockMasker& masker() const;
  void check_rows(const Problem& on_host) const;
  void report_in_block(const Problem& on_host, ir::Point corner, std::int64_t side) const;

  const ir::Graph& graph_;
  const Backend& backend_;
  Device device_;
  ReadSearch search_;
  std::vector<ir::Id> rows_;
  Lazy<BlockMasker> masker_;
};

/// Page numbers that a kept key needs.
class PageCheck {
 public:
  /// It refers to the graph.
  PageCheck(const ir::Graph& graph, ir::Id mask) : written_(graph), mask_(mask) {}

  void check(const Problem& problem, const Operands& operands) const;

 private:
  struct Bounded {
    ir::Graph graph;
    ir::Id may_keep;
  };
  const Bounded& bounded() const;

  const ir::Graph& written_;
  ir::Id mask_;
  Lazy<Bounded> bounded_;
};

}  // namespace maskl::runtime
