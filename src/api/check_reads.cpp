// The checks that wait for the stream, and work on host copies of whatever lives on a device.
#include <cstddef>
#include <deque>
#include <vector>

#include "api/backends.hpp"
#include "api/call.hpp"
#include "core/fail.hpp"
#include "runtime/arguments/checks.hpp"
#include "runtime/arguments/layout.hpp"
#include "runtime/host.hpp"

namespace maskl::api {
namespace {

/// A call whose pointers all lead to host memory.
class HostCall {
 public:
  /// Without `with_parameters`, only the lengths and the offsets do.
  HostCall(const Call& call, Stream stream, bool with_parameters = true) : call_(call), stream_(stream) {
    if (backend_of(call.device()).is_host()) return;
    move_to_host(call_.batch.q);
    move_to_host(call_.batch.kv);
    for (std::size_t i = 0; with_parameters && i < call.variant->parameters().size(); ++i) {
      const auto* tensor = call.arguments[i] != nullptr ? std::get_if<Tensor>(&call.arguments[i]->held) : nullptr;
      if (tensor != nullptr) call_.arguments[i] = &values_.emplace_back(copy_of(*tensor));
    }
  }

  runtime::Problem problem() const { return call_.problem(); }

 private:
  Tensor copy_of(Tensor tensor) {
    const runtime::Footprint footprint = runtime::check_shape("a tensor", tensor);
    std::vector<std::byte>& copy = copies_.emplace_back(static_cast<std::size_t>(footprint.bytes()));
    if (!copy.empty()) {
      const void* first = static_cast<const std::byte*>(tensor.data) + footprint.begin;
      backend_of(call_.device()).copy_to_host(copy.data(), first, copy.size(), call_.device(), stream_);
    }
    tensor.data = copy.data() - footprint.begin;
    tensor.device = Device::cpu();
    return tensor;
  }

  template <class Element>
  void move_to_host(const Element*& list, DType dtype, std::int64_t size, std::int64_t stride) {
    if (list == nullptr) return;
    list = static_cast<const Element*>(copy_of(Tensor::view(list, dtype, call_.device(), {size}, {stride})).data);
  }

  void move_to_host(abi::Axis& axis) {
    const std::int64_t sequences = call_.batch.sequences;
    move_to_host(axis.starts, DType::i32, sequences + 1, 1);
    move_to_host(axis.used, DType::i32, sequences, 1);
    const DType dtype = axis.offset.kind == abi::Offset::array32 ? DType::i32 : DType::i64;
    move_to_host(axis.offset.data, dtype, sequences, axis.offset.stride);
  }

  Call call_;
  Stream stream_;
  std::deque<Value> values_;
  std::deque<std::vector<std::byte>> copies_;
};

void report_bad_read(const ir::Interpreter& interpreter, ir::Id root, const char* part, const ir::Point& at) {
  if (const std::optional<std::string> fault = interpreter.bad_read(root)) {
    fail(ErrorCode::bad_read, "in the {}, at b = {}, h = {}, q = {}, kv = {}: {}", part, at.b, at.h, at.q, at.kv,
         *fault);
  }
}

}  // namespace

void check_lengths_now(const Call& call, Stream stream) {
  runtime::check_lengths(HostCall(call, stream, false).problem());
}

void check_mask_now(const Call& call, bool trusts_reads, const runtime::Queue& queue) {
  const runtime::ReadCheck& reads = call.variant->mask_reads();
  const bool checks_reads = !trusts_reads && reads.is_needed(call.problem());
  const HostCall host(call, queue.stream, checks_reads);
  runtime::check_lengths(host.problem());
  if (checks_reads) reads.check(call.problem(), host.problem(), queue);
}

void check_reads(const Call& call, Need need, Stream stream) {
  const ir::Program& program = call.variant->program();
  const bool with_score = need == Need::MaskAndScore;
  const ir::Id score = with_score ? program.score : program.mask;
  const auto uses = static_cast<ir::Uses>(program.graph[program.mask].uses | program.graph[score].uses);
  if ((uses & ir::uses_memory) == 0 || !runtime::has_queries(call.batch)) return;

  const HostCall host(call, stream);
  const runtime::Problem problem = host.problem();
  ir::Interpreter interpreter(program.graph, std::array{program.mask, score}, problem.arguments, {.check_reads = true});
  const runtime::Planes planes(problem.batch, uses);
  for (std::int64_t plane = 0; plane < planes.count(); ++plane) {
    const auto [b, h] = planes[plane];
    ir::Point at = runtime::first_point(problem.batch, b, h);
    for (at.q = at.q_offset; at.q < at.q_offset + at.q_len; ++at.q) {
      for (at.kv = at.kv_offset; at.kv < at.kv_offset + at.kv_len; ++at.kv) {
        const bool is_kept = interpreter.run(at).integer != 0;
        report_bad_read(interpreter, program.mask, "mask", at);
        if (is_kept && with_score) report_bad_read(interpreter, score, "score", at);
      }
    }
  }
}

}  // namespace maskl::api
