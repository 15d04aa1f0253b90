// The only file that includes CLI11, which is slow to compile.
#include "command_line.hpp"

#include <CLI/CLI.hpp>
#include <charconv>

#include "commands.hpp"
#include "failure.hpp"
#include "numbers.hpp"

namespace masklc {
namespace {

using maskl::DType;
using maskl::experimental::Format;

constexpr std::int64_t most_positions = 1 << 30, most_heads = 1 << 20, most_dims = 1 << 16;

/// "4096", or "4k" and "1M" in powers of 1024.
std::int64_t parse_count(const std::string& flag, std::string_view text, std::int64_t least, std::int64_t most) {
  std::int64_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  const std::string suffix = lower_case(text.substr(end - text.data()));
  const std::int64_t unit = suffix.empty() ? 1 : suffix == "k" ? 1 << 10 : suffix == "m" ? 1 << 20 : 0;
  if (error != std::errc{} || unit == 0 || count < 0 || count > most / unit || count * unit < least) {
    fail<UsageError>("{} takes a whole number from {} to {}, not '{}'", flag, least, most, text);
  }
  return count * unit;
}

Extent parse_block(const std::string& text) {
  const std::size_t cross = text.find_first_of("xX,");
  const std::int64_t rows = parse_count("--block", text.substr(0, cross), 1, most_positions);
  return {rows, cross == std::string::npos ? rows : parse_count("--block", text.substr(cross + 1), 1, most_positions)};
}

template <class T>
using Choices = std::vector<std::pair<std::string, T>>;

/// Declares one command's flags.
class Flags {
 public:
  Flags(CLI::App& command, Options& options) : command_(command), options_(options) {}

  CLI::Option* parsed(const std::string& name, const std::string& type, const std::string& help,
                      const std::function<void(const std::string&)>& store) {
    return command_.add_option_function<std::string>(name, store, help)->type_name(type)->group(group_);
  }

  CLI::Option* text(const std::string& name, const std::string& type, std::string& value, const std::string& help) {
    return parsed(name, type, help, [&value](const std::string& given) { value = given; });
  }

  void flag(const std::string& name, bool& value, const std::string& help) {
    command_
        .add_flag_callback(
            name, [&value] { value = true; }, help)
        ->group(group_);
  }

  template <class T>
  void count(const std::string& name, T& value, std::int64_t least, std::int64_t most, const std::string& help) {
    parsed(name, "N", help, [=, &value](const std::string& given) { value = parse_count(name, given, least, most); });
  }

  template <class T>
  void real(const std::string& name, std::optional<T>& value, const std::string& help) {
    parsed(name, "X", help, [name, &value](const std::string& given) {
      const auto number = parse_number(given);
      if (!number || !std::isfinite(number->real)) fail<UsageError>("{} takes a number, not '{}'", name, given);
      value = static_cast<T>(number->real);
    });
  }

  /// `shown` lists the choices for the help, which leaves their other spellings out.
  template <class T>
  CLI::Option* choice(const std::string& name, const std::string& shown, T& value, const Choices<T>& choices,
                      const std::string& help) {
    return parsed(name, shown, help, [=, &value](const std::string& given) {
      const auto found = std::ranges::find(choices, lower_case(given), &std::pair<std::string, T>::first);
      if (found == choices.end()) fail<UsageError>("{} takes {}, not '{}'", name, shown, given);
      value = found->second;
    });
  }

  void output(const std::string& type, const std::string& help) { text("-o,--output", type, options_.output, help); }

  void block() {
    parsed("--block", "ROWSxCOLUMNS", "The size of a tile (128x128)",
           [&block = options_.block](const std::string& given) { block = parse_block(given); });
  }

  void seed() { count("--seed", options_.seed, 0, INT64_MAX, "Seeds the random q, k and v, and dropout (0)"); }

  /// What machine code for training depends on.
  void training() {
    real("--dropout", options_.dropout, "The probability of dropping a weight (0)");
    command_.add_option("--gradient", options_.d_params, "In backward, a parameter of the score to differentiate by")
        ->type_name("NAME")
        ->allow_extra_args(false)
        ->group(group_);
  }

  void backward(const std::string& help) {
    flag("--backward", options_.backward, help);
    flag("--deterministic", options_.deterministic, "Make backward bitwise repeatable on a GPU");
    training();
  }

  void program() {
    group_ = "Program";
    text("MASK", "", options_.mask, "An expression, @FILE, or - for standard input")->required();
    text("--score", "EXPR", options_.score, "Replaces each scaled logit; also @FILE or -");
    repeated("--bind", options_.bindings, "A parameter: a number, a list such as [1,2,3], or a .npy or text file");
    repeated("--constant", options_.constants, "A number to bake into the kernels");
    text("--encoding", "NAME", options_.encoding, "That of text files, such as utf-16 or latin1 (UTF-8)");
    choice("--labels", "none|header|index|both", options_.labels,
           {{"none", Labels{}},
            {"header", Labels{true, false}},
            {"index", Labels{false, true}},
            {"both", Labels{true, true}}},
           "Whether a text table's first row and column are labels, where its numbers leave that open");
  }

  void cache_dtype() {
    const auto add = [&](DType dtype, const std::string& help) {
      const auto store = [&chosen = options_.kv_dtype, dtype] { chosen = dtype; };
      return command_.add_flag_callback(std::string("--") + maskl::name_of(dtype), store, help)->group(group_);
    };
    CLI::Option* e4m3 = add(DType::e4m3, "Keys and values are 8-bit floats");
    add(DType::e5m2, "The same, with more range and less precision")->excludes(e4m3);
  }

  void signature() {
    group_ = "Shapes";
    count("--head-dim", options_.head_dim, 1, most_dims, "The size of a query or key (128)");
    count("--value-dim", options_.value_dim, 1, most_dims, "The size of a value (--head-dim)");
    choice("--dtype", "bf16|fp16|fp32|e4m3", options_.dtype,
           {{"bf16", DType::bf16},
            {"bfloat16", DType::bf16},
            {"fp16", DType::f16},
            {"f16", DType::f16},
            {"float16", DType::f16},
            {"fp32", DType::f32},
            {"f32", DType::f32},
            {"float32", DType::f32},
            {"e4m3", DType::e4m3}},
           "The type of q, k and v (that of the files, else bf16; fp32 when running on the CPU)");
  }

  /// How the tensors lie, and the options that a schedule may depend on.
  void layout() {
    group_ = "Layout";
    choice("--layout", "contiguous|packed|paged", options_.layout,
           {{"contiguous", Layout::contiguous}, {"packed", Layout::packed}, {"paged", Layout::paged}},
           "How keys and values lie (contiguous; paged with --page-size)");
    choice("--q-layout", "contiguous|packed", options_.q_layout,
           {{"contiguous", Layout::contiguous}, {"packed", Layout::packed}},
           "How queries lie (packed if keys are, or if keys are paged and queries' lengths are listed)");
    count("--page-size", options_.page_size, 1, most_positions, "Keys in a page (16)");
    text("--lens", "LIST", options_.lens, "Each sequence's queries and keys: a list or a file");
    text("--q-lens", "LIST", options_.q_lens, "Each sequence's queries (--lens)");
    text("--kv-lens", "LIST", options_.kv_lens, "Each sequence's keys (--lens)");
    cache_dtype();
    flag("--sinks", options_.sinks, "Give each head a sink logit of 0");
    flag("--batch-invariant", options_.batch_invariant, "Make each sequence's result independent of its batch");
  }

  /// The program, its shapes and where it runs.
  void problem() {
    problem_on_the_host();
    choice("--device", "auto|cpu|cuda", options_.device,
           {{"auto", std::nullopt}, {"cpu", maskl::Device::cpu()}, {"cuda", maskl::Device::cuda()}},
           "Where to run (auto: the GPU if there is one)");
  }

  void problem_on_the_host() {
    program();
    group_ = "Shapes";
    count("--len", options_.len, 0, most_positions, "Queries and keys in a sequence; 4k is 4096");
    count("--q-len", options_.q_len, 0, most_positions, "Queries in a sequence (--len)");
    count("--kv-len", options_.kv_len, 0, most_positions, "Keys in a sequence (--len)");
    count("--batch", options_.batch, 1, most_heads, "Sequences (1)");
    count("--heads", options_.heads, 1, most_heads, "Query heads (1)");
    count("--kv-heads", options_.kv_heads, 1, most_heads, "Key and value heads (--heads)");
    signature();
    text("--q-offset", "N|end|LIST", options_.q_offset, "The first query's position (0); end aligns the last ones");
    text("--kv-offset", "N|LIST", options_.kv_offset, "The first key's position (0)");
    real("--scale", options_.scale, "Multiplies each logit (1 / sqrt(head dim))");
    group_ = "Running";
    count("--threads", options_.threads, 0, 4096, "CPU threads (0: OMP_NUM_THREADS, or every usable core)");
    flag("--check-reads", options_.check_reads, "Also fail on an index that counts from the end; slow");
    flag("--trust-reads", options_.trust_reads, "Let a read that is out of range give 0");
  }

  void repeated(const std::string& name, std::vector<std::string>& values, const std::string& help,
                const std::string& type = "NAME=VALUE") {
    command_.add_option(name, values, help)->type_name(type)->allow_extra_args(false)->group(group_);
  }

 private:
  CLI::App& command_;
  Options& options_;
  std::string group_ = "Options";
};

class CommandLine {
 public:
  explicit CommandLine(Options& options) : options_(options) {
    app_.set_version_flag("--version", std::string("masklc ") + maskl::version());
    app_.require_subcommand(0, 1);
    app_.get_formatter()->column_width(32);
    app_.footer(
        "Examples:\n"
        "  masklc show 'causal && chunk(256)' --len 1k\n"
        "  masklc run 'q>=kv && doc[q]==doc[kv]' --bind doc=ids.npy --len 32k --verify\n"
        "  masklc emit cuda 'window(w)' --score 'softcap(score, 50)'\n\n"
        "'masklc COMMAND --help' lists a command's flags. The exit status is 1 for a bad expression, bad data or a\n"
        "failed check, and 2 for wrong usage.");
    add_inspecting_commands();
    add_mask_commands();
    add_running_commands();
    add_export_command();
    add_housekeeping_commands();
  }

  Command parse(std::vector<std::string> reversed_arguments) {
    const std::string first = reversed_arguments.empty() ? "" : reversed_arguments.back();
    try {
      app_.parse(reversed_arguments);
    } catch (const CLI::Success& request) {
      app_.exit(request);
      return nullptr;
    } catch (const CLI::ParseError& error) {
      const bool has_extras = dynamic_cast<const CLI::ExtrasError*>(&error) != nullptr;
      if (app_.get_subcommands().empty()) {
        fail<UsageError>("{}\n{}", has_extras ? fmt::format("'{}' is not a command", first) : error.what(),
                         app_.help());
      }
      fail<UsageError>("{}\n{}'masklc {} --help' lists the flags.", error.what(),
                       has_extras ? "An expression needs quotes, and a parameter needs --bind. " : "",
                       app_.get_subcommands()[0]->get_name());
    }
    if (chosen_ == nullptr) fail<UsageError>("name a command\n{}", app_.help());
    return chosen_;
  }

 private:
  Flags add(const std::string& name, Command command, const std::string& summary, const std::string& example) {
    CLI::App& app = *app_.add_subcommand(name, summary)->group("Commands");
    app.callback([this, command] { chosen_ = command; });
    app.footer("Example:\n  masklc " + name + " " + example);
    Flags flags(app, options_);
    flags.flag("--json", options_.json, "Print the result as JSON");
    return flags;
  }

  void add_inspecting_commands() {
    add("check", check, "Print the simplified program and its parameters", "'causal && q - kv < w'").program();

    Flags flags = add("emit", emit, "Print generated code", "cuda 'window(256)' --dtype fp16 --head-dim 64");
    const Choices<Format> formats{{"ir", Format::ir},
                                  {"cuda", Format::cuda},
                                  {"ptx", Format::ptx},
                                  {"cubin", Format::cubin},
                                  {"llvm", Format::llvm}};
    flags.choice("FORMAT", "ir|cuda|ptx|cubin|llvm", options_.emit.format, formats, "What to print")->required();
    flags.text("--kernel", "NAME", options_.emit.kernel,
               "forward, decode, backward, plan, or another that the manual lists (forward)");
    flags.text("--arch", "NAME", options_.emit.arch, "The GPU to compile for (sm_90a)");
    flags.flag("--trace", options_.trace, "With ir, also list the simplifier's rewrites");
    flags.output("FILE", "Write the code there");
    flags.training();
    flags.program();
    flags.signature();
    flags.layout();

    Flags chosen = add("explain", explain, "Print the schedule that a GPU would run, and why",
                       "'window(1024)' --q-len 1 --kv-len 32k --q-offset end --heads 32 --kv-heads 8 --page-size 16");
    chosen.text("--arch", "NAME", options_.emit.arch, "The GPU to choose for (sm_90a)");
    chosen.backward("Also explain backward");
    chosen.problem_on_the_host();
    chosen.layout();
  }

  void add_mask_commands() {
    Flags drawing = add("show", show, "Draw a mask", "'kv < 4 || window(1024)' --len 8k -o mask.png");
    drawing.output("FILE.png", "Draw there, not in the terminal");
    drawing.count("--size", options_.size, 8, 8192, "The longer side: characters (64) or pixels (512)");
    drawing.count("--sequence", options_.sequence, 0, most_heads - 1, "The value of b to show (0)");
    drawing.count("--head", options_.head, 0, most_heads - 1, "The value of h to show (0)");
    drawing.block();
    drawing.problem();

    Flags dense = add("eval", eval, "Write the dense mask", "'doc[q] == doc[kv]' --bind 'doc=[0,0,1]' --len 3");
    dense.output("FILE.npy", "Write bool [batch, heads, queries, keys], and print no digits");
    dense.problem();

    Flags tiles = add("blocks", blocks, "Count empty, partial and full tiles", "'window(4096)' --len 1M");
    tiles.output("FILE.npy", "Write u8 [batch, heads, rows, columns]: 0 empty, 1 partial, 2 full");
    tiles.block();
    tiles.problem();
  }

  void add_running_commands() {
    Flags once = add("run", run, "Run attention on files or on random input",
                     "causal --q q.npy --k k.npy --v v.npy -o out.npy --verify");
    once.text("--q", "FILE.npy", options_.q_file, "Queries, [batch, heads, length, dim] (random, 1024 long)");
    once.text("--k", "FILE.npy", options_.k_file, "Keys");
    once.text("--v", "FILE.npy", options_.v_file, "Values");
    once.output("FILE.npy", "Write the output; bf16 is saved as float32");
    once.text("--lse", "FILE.npy", options_.lse_file, "Write each row's log-sum-exp");
    once.seed();
    once.flag("--verify", options_.verify, "Compare with float64, on sampled rows if the problem is large");
    once.count("--verify-rows", options_.verify_rows, 1, most_positions, "Verify this many rows of each head");
    once.real("--tolerance", options_.tolerance, "Verify against this relative error (the dtype's accuracy bound)");
    once.backward("Also run backward, from a random gradient of the output");
    once.problem();

    Flags timed = add("bench", bench, "Time compiling, planning and the kernel", "causal --len 8k --heads 32");
    timed.flag("--plan-only", options_.plan_only, "Time planning alone, without allocating q, k and v");
    timed.backward("Also time backward");
    timed.seed();
    timed.problem();
    timed.layout();
  }

  void add_export_command() {
    Flags flags = add("export", export_bundle, "Write a bundle of GPU kernels, which runs without NVRTC",
                      "'causal && doc[q] == doc[kv]' --type 'doc=i32[1]' -o documents.maskl");
    flags.output("FILE", "Write the bundle there");
    flags.repeated("--arch", options_.archs, "A GPU to compile for, such as sm_80; repeat it for several (sm_90a)",
                   "NAME");
    flags.flag("--backward", options_.backward, "Add the backward kernels");
    flags.training();
    flags.program();
    flags.repeated("--type", options_.types, "A parameter's type: i32[2] is a tensor of rank 2, and i64 a host scalar",
                   "NAME=TYPE");
    flags.signature();
    flags.choice("--layout", "contiguous|paged|both", options_.paged,
                 {{"contiguous", false}, {"paged", true}, {"both", std::nullopt}},
                 "How keys and values lie; packed ones are contiguous (both; with --backward, contiguous)");
    flags.cache_dtype();
  }

  void add_housekeeping_commands() {
    add("cache", cache, "Describe or empty the cache of compiled kernels", "clear")
        .choice("ACTION", "info|clear", options_.clear, {{"info", false}, {"clear", true}}, "What to do (info)");
    add("doctor", doctor, "Say what was found on this machine, and what to install", "--json")
        .text("--arch", "NAME", options_.explained_arch,
              "List the tile sizes for this GPU, such as sm_86 (those of GPU 0)");
  }

  CLI::App app_{"MaskL compiles attention masks, written as expressions, into attention kernels.", "masklc"};
  Options& options_;
  Command chosen_ = nullptr;
};

}  // namespace

Command parse_command_line(std::vector<std::string> arguments, Options& options) {
  // A mask such as "-w <= q - kv" is no flag. A leading space tells CLI11 so.
  for (std::string& argument : arguments) {
    const bool has_operator = argument.find_first_of("<>=(") != std::string::npos;
    if (argument.starts_with('-') && !argument.starts_with("--") && has_operator) argument.insert(0, " ");
  }
  std::ranges::reverse(arguments);
  return CommandLine(options).parse(std::move(arguments));
}

}  // namespace masklc
