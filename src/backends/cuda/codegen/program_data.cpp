#include "backends/cuda/codegen/program_data.hpp"

#include <bit>
#include <set>
#include <utility>

#include "backends/cuda/codegen/expression.hpp"

namespace maskl::cuda {
namespace {

std::string field_type(const ParamType& type) {
  if (type.rank > 0) return fmt::format("TensorParam<{}, {}>", stored_type(type.dtype), type.rank);
  if (type.is_tensor) return fmt::format("const {}*", stored_type(type.dtype));
  return type.dtype == DType::i64 ? "i64" : (type.dtype == DType::boolean ? "alignas(8) bool" : "HostReal");
}

void pack_value(const Value& value, std::vector<std::uint64_t>& words) {
  if (const auto* tensor = std::get_if<Tensor>(&value.held)) {
    words.push_back(reinterpret_cast<std::uintptr_t>(tensor->data));
    for (int axis = 0; axis < tensor->rank; ++axis) {
      words.push_back(tensor->shape[axis]);
      words.push_back(tensor->strides[axis]);
    }
  } else if (const auto* real = std::get_if<double>(&value.held)) {
    words.push_back(std::bit_cast<std::uint64_t>(*real));
    words.push_back(std::bit_cast<std::uint32_t>(static_cast<float>(*real)));
  } else if (const auto* flag = std::get_if<bool>(&value.held)) {
    words.push_back(*flag ? 1 : 0);
  } else {
    words.push_back(std::get<std::int64_t>(value.held));
  }
}

/// An abi::Table with `len` entries in each plane.
void pack_table(Planes planes, std::int64_t len, std::int64_t entry_bytes, Carver& memory,
                std::vector<std::uint64_t>& words) {
  words.push_back(
      reinterpret_cast<std::uintptr_t>(memory.take<std::byte>({planes.sequences, planes.heads, len, entry_bytes})));
  words.push_back(planes.sequences > 1 ? planes.heads * len : 0);
  words.push_back(planes.heads > 1 ? len : 0);
  words.push_back(len);
}

}  // namespace

std::string_view stored_type(DType dtype) {
  switch (dtype) {
    case DType::boolean: return "Flag";
    case DType::u8: return "unsigned char";
    case DType::i8: return "signed char";
    case DType::i16: return "short";
    case DType::i32: return "i32";
    case DType::i64: return "i64";
    case DType::f16: return "F16";
    case DType::bf16: return "BF16";
    case DType::f32: return "float";
    case DType::f64: return "double";
    case DType::e4m3: return "E4M3";
    case DType::e5m2: return "E5M2";
  }
  return {};
}

Planes Planes::of(const abi::Batch& batch, ir::Uses uses) {
  const bool shared = runtime::same_for_all_sequences(batch, (uses & ir::uses_b) != 0);
  return {shared ? 1 : batch.sequences, (uses & ir::uses_h) != 0 ? batch.heads : 1};
}

ProgramData ProgramData::of_mask(const passes::Optimised& program) {
  return {program.graph, program.mask, &program.bounds, nullptr};
}

ProgramData ProgramData::of_score(const passes::Optimised& program, bool with_derivatives) {
  return {program.graph, program.score, nullptr, with_derivatives ? &program.derivatives.value() : nullptr};
}

ProgramData::ProgramData(const ir::Graph& graph, const passes::Hoisted& program, const passes::TileBounds* bounds,
                         const passes::Derivatives* derivatives)
    : graph_(graph), program_(program), bounds_(bounds), roots_{program.value} {
  if (derivatives != nullptr) {
    derivatives_ = *derivatives;
    roots_ = derivatives->roots_with(program.value);
    std::set<std::size_t> differentiated;
    for (const passes::ReadDerivative& one : derivatives->by_read) differentiated.insert(graph[one.read].imm);
    differentiated_.assign(differentiated.begin(), differentiated.end());
  }
  for (const passes::CountTable& table : program.counts) supporting_.push_back(table.count);
  for (const passes::TokenTable& table : program.tokens) supporting_.push_back(table.value);
  if (bounds != nullptr) {
    for (const passes::Summary& summary : bounds->summaries) supporting_.push_back(summary.value);
    supporting_.insert(supporting_.end(), {bounds->may_keep, bounds->must_keep});
  }
  std::vector<ir::Id> roots = supporting_;
  roots.insert(roots.end(), roots_.begin(), roots_.end());
  std::set<std::size_t> read;
  for (const ir::Id id : graph.post_order(roots)) {
    uses_ |= graph[id].uses;
    if (ir::reads_parameter(graph[id].op)) read.insert(graph[id].imm);
  }
  parameters_.assign(read.begin(), read.end());
}

ProgramData ProgramData::with_reads(std::vector<passes::ReadDerivative> by_read, std::vector<ir::Id> by_squares) const {
  ProgramData fewer = *this;
  fewer.reads_by_squares_ = std::move(by_squares);
  passes::Derivatives& derivatives = fewer.derivatives_.value();
  derivatives.by_read = std::move(by_read);
  fewer.roots_ = derivatives.roots_with(program_.value);
  return fewer;
}

ProgramData ProgramData::holding(const passes::ReadDerivative& read) const {
  ProgramData holder = with_reads({read});
  holder.held_read_ = read.read;
  return holder;
}

std::string ProgramData::declaration() const {
  std::string fields;
  for (const std::size_t index : parameters_) {
    const Parameter& parameter = graph_.parameters()[index];
    const std::string type = field_type(parameter.type);
    fields += fmt::format("{} {};\n", type, field_of(parameter));
  }
  for (const std::size_t index : differentiated_)
    fields += fmt::format("float* d{};\n", field_of(graph_.parameters()[index]));
  for (std::size_t i = 0; i < program_.counts.size(); ++i) fields += fmt::format("Table<i32> count{};\n", i);
  for (std::size_t i = 0; i < program_.tokens.size(); ++i) {
    const passes::TokenTable& table = program_.tokens[i];
    const ir::Type type = graph_[table.value].type;
    fields += fmt::format("Table<{}> token{};\n", is_real(type) ? name_of(type) : (table.narrow ? "i32" : "i64"), i);
  }
  return fields;
}

void ProgramData::pack(const runtime::Problem& problem, Carver& memory, std::vector<std::uint64_t>& words,
                       std::span<float* const> gradients) const {
  const abi::Batch& batch = problem.batch;
  words.clear();
  for (const std::size_t index : parameters_) pack_value(*problem.arguments[index], words);
  for (const std::size_t index : differentiated_)
    words.push_back(gradients.empty() ? 0 : reinterpret_cast<std::uintptr_t>(gradients[index]));
  for (const passes::CountTable& table : program_.counts) {
    const ir::Node& count = graph_[table.count];
    const auto& tensor = std::get<Tensor>(problem.arguments[count.imm]->held);
    Planes planes = Planes::of(batch, count.uses);
    if ((count.uses & (ir::uses_b | ir::uses_sequence)) == 0) planes.sequences = 1;
    pack_table(planes, tensor.shape[tensor.rank - 1], sizeof(abi::i32), memory, words);
  }
  for (const passes::TokenTable& table : program_.tokens) {
    const abi::Axis& axis = table.side == passes::Side::Query ? batch.q : batch.kv;
    const bool is_packed = axis.starts != nullptr;
    Planes planes = Planes::of(batch, graph_[table.value].uses);
    if (is_packed) planes.sequences = 1;
    pack_table(planes, std::int64_t{is_packed ? axis.packed_tokens : axis.max_len} + 1, table.narrow ? 4 : 8, memory,
               words);
  }
  // An empty struct still takes a byte.
  words.push_back(0);
}

}  // namespace maskl::cuda
