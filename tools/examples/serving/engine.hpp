// The attention of a serving engine. A step that only decodes is padded to the next of three sizes, and replayed from
// that size's graph. Those graphs, and the steps with prompts, all run on one plan for each kind of layer.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "layers.hpp"

namespace example {

class Engine {
 public:
  static constexpr int graph_count = 3;

  Engine(const maskl::Attention& attention, const std::vector<LayerKind>& model, const Sizes& sizes, Device device)
      : sizes_(sizes), stream_(device), batch_(attention, sizes, stream_) {
    for (const LayerKind& kind : model) model_.emplace_back(attention, kind, sizes, batch_, stream_).begin_step({});
    for (int graph = 0; graph < graph_count; ++graph) {
      graphs_.emplace_back(stream_, [this, size = graph_size(graph)] { attend(size, size, 1); });
    }
    stream_.synchronize();
  }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  int graph_size(int graph) const { return sizes_.slots >> (graph_count - 1 - graph); }

  /// Returns which graph it replayed, if it held no prompt.
  std::optional<int> step(const std::vector<Sequence>& running) {
    batch_.describe(running);
    for (Layers& layers : model_) layers.begin_step(running);
    std::optional<int> replayed;
    if (std::ranges::all_of(running, &Sequence::is_decoding)) {
      int graph = 0;
      while (graph_size(graph) < std::ssize(running)) ++graph;
      graphs_[graph].replay(stream_.handle());
      replayed = graph;
    } else {
      attend(static_cast<int>(running.size()), batch_.tokens(), batch_.tokens());
    }
    stream_.synchronize();  // where an engine would read its sampled tokens
    return replayed;
  }

  /// Of the last step, in one layer of each kind.
  double worst_error(int turn) {
    double worst = 0;
    for (Layers& layers : model_) worst = std::max(worst, layers.worst_error(turn));
    return worst;
  }

 private:
  void attend(int slots, int tokens, int max_q_len) const {
    for (const Layers& layers : model_) layers.attend(slots, tokens, max_q_len);
  }

  Sizes sizes_;
  DeviceStream stream_;
  Batch batch_;
  std::vector<Layers> model_;
  std::vector<DeviceGraph> graphs_;
};

}  // namespace example
