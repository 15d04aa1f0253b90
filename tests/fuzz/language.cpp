// The input is "MASK" or "MASK@SCORE". It is refused with a diagnostic, or else it reaches CUDA source, and the passes
// keep what the plain interpreter makes of it, and any call of it gets a sound schedule.
#include <limits>

#include "backends/cuda/backend.hpp"
#include "compiler/ir/print.hpp"
#include "compiler/passes/simplify.hpp"
#include "fuzz.hpp"
#include "passes/tile_machine.hpp"
#include "schedules.hpp"
#include "support/random_program.hpp"

namespace maskl::test {
namespace {

constexpr std::int64_t length = 12;

template <class T>
Tensor tensor_of_edges(DType dtype, int rank) {
  using Limits = std::numeric_limits<T>;
  // Each axis has the stride 1, so that six of them stay within the elements.
  static constexpr std::array<T, 32> elements{
      0, 1, 1, 2, 5, T(-1), 0, 3, Limits::max(), Limits::lowest(), T(-7), 64, Limits::infinity(), Limits::quiet_NaN(),
      2, 9};
  const std::vector<std::int64_t> shape(rank, rank == 1 ? 16 : 5), strides(rank, 1);
  return Tensor::view(elements.data(), dtype, Device::cpu(), shape, strides);
}

/// A name's last letter can ask for a type other than the one that its use suggests.
Value value_for(const ParamType& type) {
  const char last = type.name.back();
  const bool is_float = type.dtype == DType::f32 || last == 'F';
  if (!type.is_tensor && last != 'T') {
    if (last == 'B' || type.dtype == DType::boolean) return true;
    return is_float ? Value(static_cast<float>(last % 8 - 3) / 2) : Value(last % 8 - 3);
  }
  if (last == 'B' || type.dtype == DType::boolean) return tensor_of_edges<std::uint8_t>(DType::boolean, type.rank);
  if (last == 'D') return tensor_of_edges<double>(DType::f64, type.rank);
  if (is_float) return tensor_of_edges<float>(DType::f32, type.rank);
  if (last == 'U') return tensor_of_edges<std::uint8_t>(DType::u8, type.rank);
  if (last == 'L') return tensor_of_edges<std::int64_t>(DType::i64, type.rank);
  return tensor_of_edges<std::int32_t>(DType::i32, type.rank);
}

void check_meaning(const Compiled& compiled, std::mt19937_64& random) {
  const passes::Optimised& optimised = compiled.optimised;
  ir::Interpreter written(compiled.written.graph, std::array{compiled.written.mask, compiled.written.score},
                          compiled.arguments);
  ir::Interpreter mask = interpreter_with_tables(compiled, optimised.mask, std::array{optimised.mask.value});
  ir::Interpreter score = interpreter_with_tables(compiled, optimised.score, std::array{optimised.score.value});
  for (int i = 0; i < 4; ++i) {
    const ir::Point pair = random_pair(random, length);
    const double expected = written.run(pair).integer != 0 ? written[compiled.written.score].real : -HUGE_VAL;
    require(same_bits(mask.run(pair).integer != 0 ? score.run(pair).real : -HUGE_VAL, expected),
            "the passes keep a pair's score");
  }
}

void check_bounds(const Compiled& compiled, std::mt19937_64& random) {
  const ir::Point corner = random_pair(random, length);
  const auto end_of = [&](std::int64_t first, std::int64_t offset) { return std::min(first + 2, offset + length - 1); };
  const Tile tile{corner.q, end_of(corner.q, corner.q_offset), corner.kv, end_of(corner.kv, corner.kv_offset)};
  TileJudge judge(compiled, corner);
  const Block proved = judge.by_proof(tile);
  require(proved == Block::partial || proved == judge.by_trial(tile), "a proof about a tile is true");
}

void check_source(const std::string& source) {
  const std::string_view body = std::string_view(source).substr(std::min(source.find("namespace"), source.size()));
  require(body.find_first_of("#\\") == std::string_view::npos, "no directive or escape reaches the source");
  for (std::size_t at = 0; (at = body.find('\'', at + 1)) != std::string_view::npos;) {
    const std::size_t line = body.rfind('\n', at) + 1;
    require(body.substr(line, at - line).find("//") != std::string_view::npos, "only a comment has an apostrophe");
  }
  std::string open;
  for (const char letter : body) {
    if (letter == '(' || letter == '{') open += letter == '(' ? ')' : '}';
    if (letter != ')' && letter != '}') continue;
    require(open.ends_with(letter), "the source's brackets match");
    open.pop_back();
  }
  require(open.empty(), "the source's brackets close");
}

void compile(const Source& source, std::mt19937_64& random) {
  const ir::Program inspected = lang::Parsed(source).lower({}, lang::Purpose::Inspect).program;
  Params params;
  passes::ParameterSet floats;
  for (const auto& [type, in_mask, in_score] : inspected.graph.parameters()) {
    floats[params.size()] = in_score && type.dtype == DType::f32 && type.name.back() != 'B';
    params.push_back({type.name, value_for(type)});
  }
  const auto kernel = random() % 4;
  passes::PipelineOptions options{.fold_score_into_mask = kernel != 0};
  if (kernel == 3) options.backward = floats;
  const Compiled compiled(source, params, options);
  check_meaning(compiled, random);
  if (!options.fold_score_into_mask) check_bounds(compiled, random);
  require(!ir::print(compiled.optimised.graph, compiled.optimised.mask.value).empty(), "a mask can be printed");
  check_source(cuda::emit(compiled.optimised, {.dtype = DType::bf16, .head_dim = 64},
                          {.kernel = std::array{"plan", "forward", "decode", "backward"}[kernel]}));
  if (kernel == 3) {
    check_source(check_schedule(Compiled(source, params), &compiled.optimised, random));
  } else {
    check_source(check_schedule(compiled, nullptr, random));
  }
}

void check_refusal(const Error& error, const Source& source) {
  require(error.code() <= ErrorCode::binding || error.code() == ErrorCode::unsupported, error.what());
  require(std::string_view(error.what()).size() < 2000, "a diagnostic is short");
  if (const std::optional<Span>& span = error.span()) {
    require(span->begin <= span->end && span->end <= (span->in_score ? source.score : source.mask).size(),
            "a span lies within its text");
  }
}

}  // namespace
}  // namespace maskl::test

void fuzz(std::string_view input) {
  const std::size_t at = std::min(input.find('@'), input.size());
  const maskl::Source source{.mask = std::string(input.substr(0, at)),
                             .score = std::string(input.substr(std::min(at + 1, input.size())))};
  std::mt19937_64 random(std::hash<std::string_view>{}(input));
  try {
    maskl::test::compile(source, random);
  } catch (const maskl::Error& error) {
    maskl::test::check_refusal(error, source);
  }
}

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t room);

/// Changed bytes seldom leave a program well typed, so some inputs start as whole random programs.
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t room, unsigned seed) {
  using namespace maskl::test;
  if (seed % 32 != 0) return LLVMFuzzerMutate(data, size, room);
  const RandomProgram program =
      random_program(seed, {.depth = 1 + static_cast<int>(seed / 32 % 3), .score = RandomScore::any});
  return (program.mask + "@" + program.score).copy(reinterpret_cast<char*>(data), room);
}
